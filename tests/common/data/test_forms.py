"""One conversation gives the same tokens and mask in every form."""

import json
from math import nan

import pytest

from dflash_pipeline.common.errors import RowError
from support.chats import chat
from support.rows import (
    ANSWER,
    CALL,
    END,
    LONG,
    NEXT_ANSWER,
    NEXT_QUESTION,
    QUESTION,
    SHORT,
    SYSTEM,
    TEMPLATES,
    THOUGHT,
    TOOL,
    samples_of,
    supervised,
    template,
    turns,
    words,
)

IGNORED = -100


def sharegpt(speakers, texts):
    return {"conversations": [{"from": speaker, "value": text} for speaker, text in zip(speakers, texts, strict=True)]}


def in_typed_parts(message):
    text = message["content"]
    return message | {"content": [{"type": "text", "text": text[:2]}, {"type": "text", "text": text[2:]}]}


EXCHANGES = [QUESTION, ANSWER, NEXT_QUESTION, NEXT_ANSWER]
LONG_FORMS = [
    LONG,
    {"conversations": LONG},
    {"messages": json.dumps(LONG)},
    {"Messages": [{"Role": message["role"].upper(), "Content": message["content"]} for message in LONG]},
    {"messages": [{"role": "developer", "content": SYSTEM}, *LONG[1:]]},
    {"messages": [in_typed_parts(message) for message in LONG]},
    {
        "messages": [message | {"tool_calls": None, "reasoning_content": "", "weight": 1} for message in LONG],
        "tools": None,
    },
    sharegpt(["system", "human", "gpt", "user", "chatgpt"], [SYSTEM, *EXCHANGES]),
    sharegpt(["human", "bing", "human", "bard"], EXCHANGES) | {"system": SYSTEM},
    sharegpt(["Human", "model", "Human", "GPT"], EXCHANGES) | {"system": SYSTEM},
    {
        "instruction": NEXT_QUESTION,
        "input": "",
        "output": NEXT_ANSWER,
        "system": SYSTEM,
        "history": [[QUESTION, ANSWER]],
    },
    {"prompt": LONG[:4], "completion": LONG[4:]},
    {"input": LONG[:4], "output": NEXT_ANSWER},
    {"input": LONG[1:4], "output": NEXT_ANSWER, "system_prompt": SYSTEM, "reasoning": "off"},
]
SHORT_FORMS = [
    {"instruction": "Name a cat.", "input": "Any cat.", "output": ANSWER, "text": "Alpaca has this column too."},
    {"prompt": QUESTION, "completion": ANSWER},
    {"instruction": QUESTION, "response": ANSWER},
    {"question": QUESTION, "answer": ANSWER},
    {"query": QUESTION, "response": ANSWER},
    {"instruction": "Name a cat.", "context": "Any cat.", "response": ANSWER},
    {"question": "Name a cat.", "input": "Any cat.", "answer": ANSWER, "thinking": False},
    {"prompt": QUESTION, "input": "Any cat.", "output": ANSWER},
    {"input": QUESTION, "output": ANSWER},
    {"messages": [*SHORT, {"role": "user", "content": "Thanks."}]},
]


@pytest.mark.parametrize(("messages", "forms"), [(LONG, LONG_FORMS), (SHORT, SHORT_FORMS)], ids=["long", "short"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_every_form_gives_the_same_tokens_and_mask(name, messages, forms):
    expected = words({"messages": messages}, name)
    text = template(name).tokenizer.apply_chat_template(messages, tokenize=False, enable_thinking=False)
    for form in (*forms, {"text": text}):
        assert words(form, name) == expected, form


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_tokenized_form_gives_the_same_tokens_and_mask(name):
    (sample,) = samples_of(SHORT, name).samples
    ids = sample.ids.tolist()
    mask = sample.mask.tolist()
    labels = [token if is_supervised else IGNORED for token, is_supervised in zip(ids, mask)]
    forms = [
        {"input_ids": ids, "loss_mask": mask},
        {"input_ids": ids, "labels": labels},
        {"input_ids": [0, *ids], "labels": [IGNORED, *labels], "attention_mask": [0] + [1] * len(ids)},
    ]
    for form in forms:
        assert words(form, name) == words(SHORT, name), form


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_way_of_writing_reasoning_gives_the_same(name):
    def answered(**answer):
        return [{"role": "user", "content": NEXT_QUESTION}, {"role": "assistant", **answer}]

    inline = f"<think>\n{THOUGHT}\n</think>\n\n{NEXT_ANSWER}"
    opened_by_the_prompt = inline.removeprefix("<think>\n")
    usual = answered(content=NEXT_ANSWER, reasoning_content=THOUGHT)
    forms = [
        answered(content=NEXT_ANSWER, reasoning=THOUGHT),
        answered(content=NEXT_ANSWER, thinking=THOUGHT),
        answered(content=NEXT_ANSWER, thinking_content=THOUGHT),
        answered(content=inline, reasoning_content=""),
        {"input": NEXT_QUESTION, "output": inline, "reasoning": "A summary."},
    ]
    for text in (inline, opened_by_the_prompt, f"<think>{THOUGHT}</think>{NEXT_ANSWER}"):
        forms.append(answered(content=text))
        forms.append({"input": NEXT_QUESTION, "output": text, "reasoning": "on"})
    for form in forms:
        assert words(form, name) == words(usual, name), form

    generated = {"qwen3": inline, "qwen3_6": opened_by_the_prompt, "qwen3_8": opened_by_the_prompt}
    assert supervised(usual, name) == [[generated.get(name, NEXT_ANSWER) + END]]
    assert samples_of(usual, name).counts.unrendered_reasoning == (name == "smollm2")


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_way_of_writing_tools_gives_the_same(name):
    def openai(calls, tools):
        calling = {"role": "assistant", "content": None, "tool_calls": calls}
        messages = [*turns(("user", QUESTION)), calling, *turns(("tool", "sunny"), ("assistant", ANSWER))]
        return {"messages": messages, "tools": tools}

    calls = [{"id": "1", "type": "function", "function": CALL}]
    tools = [{"type": "function", "function": TOOL}]
    usual = openai(calls, tools)
    shared = sharegpt(["human", "function_call", "observation", "gpt"], [QUESTION, json.dumps(CALL), "sunny", ANSWER])
    forms = [
        openai(json.dumps(calls), json.dumps(tools)),
        openai([{"function": CALL | {"arguments": '{"days":2}'}}], [TOOL]),
        shared | {"tools": json.dumps([TOOL])},
    ]
    for form in forms:
        assert words(form, name) == words(usual, name), form

    answers = [text for sample in supervised(usual, name) for text in sample]
    assert answers[-1] == ANSWER + END
    assert "sunny" not in "".join(answers)
    if name == "smollm2":  # its template drops the call, so there is nothing in that answer to learn
        assert len(answers) == 1
        assert samples_of(usual, name).counts.unrendered_calls == 1
    else:
        assert answers[0].startswith("<tool_call>")
        assert answers[0].endswith("</tool_call>" + END)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (turns(("narrator", "Once")), "unknown role"),
        (turns(("user", [{"type": "image_url", "image_url": "x"}]), ("assistant", ANSWER)), "not text"),
        (chat("\ud800", ANSWER), "lone surrogate"),
        ({"prompt": QUESTION}, "dflash regenerate"),
        ({"turns": [QUESTION, NEXT_QUESTION]}, "dflash regenerate"),
        (chat(QUESTION, " "), "no answer"),
        ([*SHORT, *turns(("system", SYSTEM)), *SHORT], "chat template failed"),
        ({"instruction": SYSTEM, "input": SHORT[:1], "output": ANSWER}, "not text"),
        ({"body": QUESTION}, "--column"),
        ({"text": "Plain prose."}, "not a conversation"),
        (
            {"text": "".join(f"<|im_start|>{role}\nx{END}\n" for role in ("user", "assistant", "tool", "assistant"))},
            "turn that is not the user's",
        ),
        ({"input_ids": [1, 2], "labels": [2, IGNORED]}, "unshifted"),
        ({"input_ids": [1, 2]}, "without loss_mask"),
        ({"input_ids": [1, 2], "loss_mask": ["0", "1"]}, "loss_mask must hold 0 and 1"),
        ({"input_ids": [1, 2], "loss_mask": [IGNORED, 2]}, "loss_mask must hold 0 and 1"),
        ({"input_ids": [1, 2], "loss_mask": [0, 1], "attention_mask": [1, nan]}, "attention_mask must hold 0 and 1"),
        ({"prompt": QUESTION, "completion": nan}, "dflash regenerate"),
        (chat(nan, ANSWER), "has no content"),
        (7, "not a JSON object"),
    ],
)
def test_unusable_rows_say_why(row, reason):
    with pytest.raises(RowError, match=reason):
        samples_of(row, "qwen3_6")


@pytest.mark.parametrize("column", ["input", "system", "reasoning", "tools", "messages"])
def test_a_cell_that_pandas_left_empty_is_not_the_word_nan(column):
    row = {"instruction": QUESTION, "output": ANSWER}
    assert words(row | {column: nan}, "qwen3") == words(row, "qwen3")
