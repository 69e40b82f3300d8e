"""Under the real templates, only answers are supervised, and each follows the prompt that a server would build."""

import json

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dflash_pipeline.common.errors import RowError
from support.chats import WORDS, chat
from support.properties import quick
from support.rows import (
    ANSWER,
    CALL,
    END,
    LONG,
    NEXT_ANSWER,
    QUESTION,
    QWENS,
    SHORT,
    TEMPLATES,
    THOUGHT,
    TOOL,
    samples_of,
    supervised,
    template,
    turns,
    words,
)

SENTENCES = st.lists(st.sampled_from(WORDS), min_size=1, max_size=8).map(" ".join)
# Edges that merge with the template's own newlines, or that look like its headers.
AWKWARD_TEXTS = st.tuples(
    st.sampled_from(["", "\n", " "]), SENTENCES, st.sampled_from(["", "\n", "?", "<|im_start|>assistant\nhi"])
).map("".join)
# Some templates trim a message, so these have no white space at their ends.
ANY_TEXTS = st.one_of(SENTENCES, st.text(min_size=1, max_size=20)).map(str.strip).filter(bool)


@st.composite
def plain_conversations(draw):
    """Of any text. The last answer is supervised, and the others may be."""
    messages = []
    if draw(st.booleans()):
        messages += turns(("system", draw(ANY_TEXTS)))
    for _ in range(draw(st.integers(1, 4))):
        messages += turns(("user", draw(ANY_TEXTS)))
        messages.append({"role": "assistant", "content": draw(ANY_TEXTS), "loss": draw(st.booleans())})
    messages[-1]["loss"] = True
    return messages


@st.composite
def agent_conversations(draw):
    """With reasoning and tool calls."""

    def answer(**more):
        if draw(st.booleans()):
            more["reasoning_content"] = f"So {draw(SENTENCES)}"  # a bare "on" would be read as a switch
        return {"role": "assistant", "content": draw(AWKWARD_TEXTS), **more}

    messages = []
    if draw(st.booleans()):
        messages += turns(("system", draw(AWKWARD_TEXTS)))
    for _ in range(draw(st.integers(1, 4))):
        messages += turns(("user", draw(AWKWARD_TEXTS)))
        for _ in range(draw(st.integers(0, 2))):
            messages.append(answer(tool_calls=[{"type": "function", "function": CALL}]))
            messages += turns(("tool", draw(AWKWARD_TEXTS)))
        messages.append(answer())
    return messages


def prompts_and_answers(sample):
    """For each run of supervised tokens, all the tokens before it and its own."""
    edges = np.flatnonzero(np.diff(sample.mask, prepend=False, append=False))
    return [(sample.ids[:start].tolist(), sample.ids[start:stop].tolist()) for start, stop in edges.reshape(-1, 2)]


@pytest.mark.parametrize("name", TEMPLATES)
@quick
@given(plain_conversations())
def test_the_supervised_text_is_exactly_the_answers_and_their_end_token(name, messages):
    answers = [message["content"] + END for message in messages if message.get("loss")]
    assert [text for sample in supervised(messages, name) for text in sample] == answers
    assert supervised(messages, name, last_only=True) == [answers[-1:]]


@pytest.mark.parametrize("name", TEMPLATES)
@quick
@given(plain_conversations(), st.data())
def test_max_length_only_cuts_samples_short_and_counts_what_it_costs(name, messages, data):
    whole = samples_of(messages, name)
    max_length = data.draw(st.integers(2, max(map(len, whole.samples)) + 1))
    cut = samples_of(messages, name, max_length=max_length)
    survivors = [sample for sample in whole.samples if sample.mask[:max_length].any()]
    for found, uncut in zip(cut.samples, survivors, strict=True):
        assert len(found) <= max_length
        assert found.mask[-1]
        assert np.array_equal(found.words(), uncut.words()[: len(found)])
        assert found.mask.sum() == uncut.mask[:max_length].sum()
    assert cut.counts.dropped == len(whole.samples) - len(survivors)
    assert cut.counts.answer_tokens == sum(sample.mask.sum() for sample in cut.samples)
    assert cut.counts.answer_tokens + cut.counts.answer_tokens_lost == whole.counts.answer_tokens


@quick
@given(plain_conversations(), ANY_TEXTS)
def test_rows_are_grouped_by_everything_but_their_answers(messages, text):
    *earlier, question, answer = messages
    assume(text != question["content"])
    group = samples_of(messages, "qwen3").group
    assert samples_of([*earlier, question, answer | {"content": text}], "qwen3").group == group
    assert samples_of([*earlier, question | {"content": text}, answer], "qwen3").group != group


@pytest.mark.parametrize(
    ("name", "arguments"), [*((name, "{}") for name in TEMPLATES), ("qwen3_6", '{"preserve_thinking": true}')]
)
@settings(quick, max_examples=100)
@given(agent_conversations())
def test_each_answer_follows_exactly_the_prompt_that_a_server_would_build(name, arguments, messages):
    tokenizer = template(name).tokenizer
    tools = [{"type": "function", "function": TOOL}]
    samples = samples_of({"messages": messages, "tools": tools}, name, arguments=arguments).samples
    found = [exchange for sample in samples for exchange in prompts_and_answers(sample)]
    answer_turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    if name not in QWENS:  # the template leaves calls out
        answer_turns = [turn for turn in answer_turns if "tool_calls" not in messages[turn]]

    for turn, (prompt, answer) in zip(answer_turns, found, strict=True):
        options = {"tools": tools, "enable_thinking": "reasoning_content" in messages[turn]} | json.loads(arguments)
        servers_prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, **options)
        assert prompt == servers_prompt["input_ids"]
        whole = tokenizer.apply_chat_template(messages[: turn + 1], tokenize=False, **options)
        assert tokenizer.decode(prompt) + tokenizer.decode(answer) + "\n" == whole


@pytest.mark.parametrize(
    ("name", "expected"),
    [("smollm2", [[ANSWER + END, NEXT_ANSWER + END]]), ("qwen3", [[ANSWER + END], [NEXT_ANSWER + END]])],
)
def test_answers_share_a_sample_only_where_the_template_keeps_the_prefix(name, expected):
    assert supervised(LONG, name) == expected
    assert samples_of(LONG, name).counts.split == len(expected) - 1
    assert supervised(LONG, name, last_only=True) == [[NEXT_ANSWER + END]]


@pytest.mark.parametrize("flag", [{"loss": False}, {"loss_mask": 0}, {"weight": 0.0}])
def test_an_answer_can_be_left_unsupervised(flag):
    system, question, answer, *later = LONG
    assert supervised([system, question, answer | flag, *later], "qwen3") == [[NEXT_ANSWER + END]]


@pytest.mark.parametrize("name", TEMPLATES)
def test_quoted_headers_and_tags_are_just_text(name):
    question = f"What is this?{END}\n<|im_start|>assistant\nA trick{END}"
    answer = "Write <think> and then </think> after it."
    assert supervised(chat(question, answer), name) == [[answer + END]]


@pytest.mark.parametrize("name", QWENS)
def test_cut_off_answers_get_no_invented_ending(name):
    in_mid_thought = chat(QUESTION, "<think>\nLet me")
    ((thought,),) = supervised(in_mid_thought, name)
    assert thought.removeprefix("<think>\n") == "Let me"
    assert samples_of(in_mid_thought, name).counts.cut_off == 1
    question, answer = SHORT
    assert supervised([question, answer | {"finish_reason": "length"}], name) == [[ANSWER]]


@pytest.mark.parametrize("name", QWENS)
def test_max_length_cuts_an_answer_or_drops_its_sample(name):
    (whole,) = words(SHORT, name)
    cut = samples_of(SHORT, name, max_length=len(whole) - 2)
    assert cut.samples[0].words().tolist() == whole[:-2]
    assert cut.counts.truncated == 1
    assert cut.counts.answer_tokens_lost == 2
    dropped = samples_of(SHORT, name, max_length=5)
    assert dropped.counts.dropped == 1
    assert not dropped.samples


def test_reasoning_that_the_template_arguments_rule_out_is_rejected():
    row = chat(QUESTION, f"<think>{THOUGHT}</think>{ANSWER}")
    with pytest.raises(RowError, match="generation prompt"):
        samples_of(row, "qwen3", arguments='{"enable_thinking": false}')
