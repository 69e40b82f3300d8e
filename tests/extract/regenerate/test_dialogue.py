import pytest

from dflash_pipeline.common.data.columns import Renames
from dflash_pipeline.common.data.conversation import Message
from dflash_pipeline.common.data.forms import parse_row
from dflash_pipeline.extract.regenerate.dialogue import Dialogue
from dflash_pipeline.extract.regenerate.output import as_row
from support.regenerating import TOOL_CALL

ANOTHER_CALL = TOOL_CALL | {"function": {"name": "other", "arguments": {}}}
ORIGINAL = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "tool_calls": [TOOL_CALL]},
    {"role": "tool", "content": "sunny"},
    {"role": "assistant", "content": "old"},
    {"role": "user", "content": "Thanks"},
    {"role": "assistant", "content": "old"},
]


@pytest.mark.parametrize(
    ("first_answer", "expected"),
    [
        (Message("assistant", "", tool_calls=(TOOL_CALL,)), ["Rain?", "", "sunny", "new", "Thanks", "new"]),
        (Message("assistant", "No idea."), ["Rain?", "No idea.", "Thanks", "new"]),
        (Message("assistant", "", tool_calls=(ANOTHER_CALL,)), ["Rain?", ""]),
        (Message("assistant", "No i", cut_off=True), ["Rain?", "No i"]),
    ],
    ids=["same call", "no call", "another call", "cut off"],
)
def test_tool_results_are_kept_only_where_they_still_fit(first_answer, expected):
    dialogue = Dialogue(parse_row(ORIGINAL, Renames()))
    answers = iter([first_answer, *[Message("assistant", "new")] * 5])
    while dialogue.next_question():
        dialogue.answer(next(answers))
    rewritten = dialogue.so_far()
    assert [message.content for message in rewritten.messages] == expected
    assert parse_row(as_row(rewritten), Renames()) == rewritten
