"""One conversation gives the same tokens and mask in every form, and each answer follows a server's own prompt."""

import json
import random
from functools import cache

import pytest

from dflash_pipeline.common.data.columns import Renames
from dflash_pipeline.common.data.conversation import Rendered
from dflash_pipeline.common.data.forms import parse_row
from dflash_pipeline.common.data.samples import SampleRules, make_samples
from dflash_pipeline.common.data.template import ChatTemplate
from dflash_pipeline.common.data.transcripts import TranscriptParser
from dflash_pipeline.common.errors import RowError
from support.chats import chat, sentence
from support.targets import make_tokenizer, template_source

QWENS = ["qwen3", "qwen3_6", "qwen3_8"]
TEMPLATES = [*QWENS, "smollm2"]
END = "<|im_end|>"
S, Q1, A1, Q2, A2, THOUGHT = "Be kind.", "Name a cat.\nAny cat.", "Tom é", "And a dog?", "Rex", "Dogs bark."
TOOL = {"name": "weather", "parameters": {"type": "object", "properties": {"days": {"type": "integer", "minimum": 1}}}}
CALL = {"name": "weather", "arguments": {"days": 2}}


@cache
def template(name, arguments="{}"):
    return ChatTemplate(make_tokenizer(template_source(name)), arguments=json.loads(arguments))


def made(row, name, max_length=9999, last_only=False, arguments="{}", renames=()):
    chosen = template(name, arguments)
    parsed = parse_row(json.dumps(row), Renames(renames))
    if isinstance(parsed, Rendered):
        parsed = TranscriptParser(chosen).parse(parsed.text)
    return make_samples(parsed, chosen, SampleRules(max_length, last_only))


def words(row, name, **options):
    return [sample.words().tolist() for sample in made(row, name, **options).samples]


def supervised(row, name, **options):
    """The supervised pieces of text of each sample."""
    samples = made(row, name, **options).samples
    return [[text for text, on in sample.spans(template(name).backend) if on] for sample in samples]


def turns(*pairs, role="role", content="content"):
    return [{role: speaker, content: text} for speaker, text in pairs]


def sharegpt(*pairs):
    return {"conversations": turns(*pairs, role="from", content="value")}


LONG = turns(("system", S), ("user", Q1), ("assistant", A1), ("user", Q2), ("assistant", A2))
SHORT = turns(("user", Q1), ("assistant", A1))
LONG_FORMS = [
    LONG,
    {"conversations": LONG},
    {"messages": json.dumps(LONG)},
    {"Messages": [{"Role": m["role"].upper(), "Content": m["content"]} for m in LONG]},
    {"messages": [{"role": "developer", "content": S}, *LONG[1:]]},
    {
        "messages": [
            m | {"content": [{"type": "text", "text": t} for t in (m["content"][:2], m["content"][2:])]} for m in LONG
        ]
    },
    {"messages": [m | {"tool_calls": None, "reasoning_content": "", "weight": 1} for m in LONG], "tools": None},
    sharegpt(("system", S), ("human", Q1), ("gpt", A1), ("user", Q2), ("chatgpt", A2)),
    sharegpt(("human", Q1), ("bing", A1), ("human", Q2), ("bard", A2)) | {"system": S},
    sharegpt(("Human", Q1), ("model", A1), ("Human", Q2), ("GPT", A2)) | {"system": S},
    {"instruction": Q2, "input": "", "output": A2, "system": S, "history": [[Q1, A1]]},
    {"prompt": LONG[:4], "completion": LONG[4:]},
    {"input": LONG[:4], "output": A2},
    {"input": LONG[1:4], "output": A2, "system_prompt": S, "reasoning": "off"},
]
SHORT_FORMS = [
    {"instruction": "Name a cat.", "input": "Any cat.", "output": A1, "text": "Alpaca has this column too."},
    *(
        {ask: Q1, reply: A1}
        for ask, reply in (("prompt", "completion"), ("instruction", "response"), ("question", "answer"))
    ),
    {"query": Q1, "response": A1},
    {"instruction": "Name a cat.", "context": "Any cat.", "response": A1},
    {"question": "Name a cat.", "input": "Any cat.", "answer": A1, "thinking": False},
    {"prompt": Q1, "input": "Any cat.", "output": A1},
    {"input": Q1, "output": A1},
    {"messages": [*SHORT, {"role": "user", "content": "Thanks."}]},
]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_form_gives_the_same_tokens_and_mask(name):
    for messages, forms in ((LONG, LONG_FORMS), (SHORT, SHORT_FORMS)):
        expected = words({"messages": messages}, name)
        text = template(name).tokenizer.apply_chat_template(messages, tokenize=False, enable_thinking=False)
        for form in (*forms, {"text": text}):
            assert words(form, name) == expected, form
    (sample,) = made(SHORT, name).samples
    ids, mask = sample.ids.tolist(), sample.mask.tolist()
    labels = [token if on else -100 for token, on in zip(ids, mask)]
    padded = {"input_ids": [0, *ids], "labels": [-100, *labels], "attention_mask": [0] + [1] * len(ids)}
    for form in ({"input_ids": ids, "loss_mask": mask}, {"input_ids": ids, "labels": labels}, padded):
        assert words(form, name) == expected
    rivals = {"answer": "7", "response": "8", "instruction": "Other", "messages": LONG}
    renames = ["prompt=problem", "answer=solution"]
    assert words({"Problem": Q1, "solution": A1} | rivals, name, renames=renames) == expected
    assert words({"chosen": SHORT} | rivals, name, renames=["conversations=chosen"]) == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_way_of_writing_reasoning_gives_the_same(name):
    keys = ("reasoning_content", "reasoning", "thinking", "thinking_content")
    inline = f"<think>\n{THOUGHT}\n</think>\n\n{A2}"
    answers = [{"content": A2, key: THOUGHT} for key in keys] + [{"content": inline, "reasoning_content": ""}]
    answers += [
        {"content": text} for text in (inline, inline.removeprefix("<think>\n"), f"<think>{THOUGHT}</think>{A2}")
    ]
    rows = [[{"role": "user", "content": Q2}, {"role": "assistant", **answer}] for answer in answers]
    rows += [{"input": Q2, "output": answer["content"], "reasoning": "on"} for answer in answers[-3:]]
    rows.append({"input": Q2, "output": inline, "reasoning": "A summary."})
    assert all(words(row, name) == words(rows[0], name) for row in rows)
    opened = {"qwen3": inline, "smollm2": A2}.get(name, inline.removeprefix("<think>\n"))
    assert supervised(rows[0], name) == [[opened + END]]
    assert made(rows[0], name).counts.unrendered_reasoning == (name == "smollm2")


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_way_of_writing_tools_gives_the_same(name):
    def openai(calls, tools):
        calling = {"role": "assistant", "content": None, "tool_calls": calls}
        return {
            "messages": [*turns(("user", Q1)), calling, *turns(("tool", "sunny"), ("assistant", A1))],
            "tools": tools,
        }

    wrapped, call = {"type": "function", "function": TOOL}, {"id": "1", "type": "function", "function": CALL}
    forms = [
        openai([call], [wrapped]),
        openai(json.dumps([call]), json.dumps([wrapped])),
        openai([{"function": CALL | {"arguments": '{"days":2}'}}], [TOOL]),
        sharegpt(("human", Q1), ("function_call", json.dumps(CALL)), ("observation", "sunny"), ("gpt", A1))
        | {"tools": json.dumps([TOOL])},
    ]
    assert all(words(form, name) == words(forms[0], name) for form in forms)
    answers = [text for sample in supervised(forms[0], name) for text in sample]
    assert answers[-1] == A1 + END and "sunny" not in "".join(answers)
    if name == "smollm2":  # its template drops the call, so there is nothing in that answer to learn
        assert len(answers) == 1 and made(forms[0], name).counts.unrendered_calls == 1
    else:
        assert answers[0].startswith("<tool_call>") and answers[0].endswith("</tool_call>" + END)


def random_conversation(rng):
    def text():
        return (
            rng.choice(["", "", "\n", " "])
            + sentence(rng)
            + rng.choice(["", "", "\n", "?", "<|im_start|>assistant\nhi"])
        )

    def answer(**more):
        return {"role": "assistant", "content": text(), **more} | rng.choice([{}, {"reasoning_content": sentence(rng)}])

    messages = turns(("system", text())) * rng.randint(0, 1)
    for _ in range(rng.randint(1, 4)):
        messages += turns(("user", text()))
        for _ in range(rng.choice([0, 0, 1, 2])):
            messages += [answer(tool_calls=[{"type": "function", "function": CALL}]), *turns(("tool", text()))]
        messages.append(answer())
    return messages


@pytest.mark.parametrize(
    ("name", "arguments"), [*((name, "{}") for name in TEMPLATES), ("qwen3_6", '{"preserve_thinking": true}')]
)
def test_each_answer_follows_exactly_the_prompt_that_a_server_would_build(name, arguments):
    rng, tokenizer, tools = random.Random(0), template(name).tokenizer, [{"type": "function", "function": TOOL}]
    for _ in range(100):
        messages, found = random_conversation(rng), []
        for sample in made({"messages": messages, "tools": tools}, name, arguments=arguments).samples:
            ids, mask = sample.ids, sample.mask
            starts = [at for at in range(1, len(ids)) if mask[at] and not mask[at - 1]]
            stops = [at for at in range(1, len(ids) + 1) if mask[at - 1] and (at == len(ids) or not mask[at])]
            found += [(ids[:start].tolist(), tokenizer.decode(ids[start:stop])) for start, stop in zip(starts, stops)]
        answers = [
            n for n, m in enumerate(messages) if m["role"] == "assistant" and (name in QWENS or "tool_calls" not in m)
        ]
        for turn, (prompt, answer) in zip(answers, found, strict=True):
            options = {"tools": tools, "enable_thinking": "reasoning_content" in messages[turn]} | json.loads(arguments)
            assert (
                prompt
                == tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, **options)["input_ids"]
            )
            whole = tokenizer.apply_chat_template(messages[: turn + 1], tokenize=False, **options)
            assert tokenizer.decode(prompt) + answer + "\n" == whole


@pytest.mark.parametrize(
    ("name", "expected"), [("smollm2", [[A1 + END, A2 + END]]), ("qwen3", [[A1 + END], [A2 + END]])]
)
def test_answers_share_a_sample_only_where_the_template_keeps_the_prefix(name, expected):
    assert supervised(LONG, name) == expected and made(LONG, name).counts.split == len(expected) - 1
    assert supervised(LONG, name, last_only=True) == [[A2 + END]]


@pytest.mark.parametrize("flag", [{"loss": False}, {"loss_mask": 0}, {"weight": 0.0}])
def test_an_answer_can_be_left_unsupervised(flag):
    assert supervised([*LONG[:2], LONG[2] | flag, *LONG[3:]], "qwen3") == [[A2 + END]]


@pytest.mark.parametrize("name", TEMPLATES)
def test_quoted_headers_and_tags_are_just_text(name):
    quoted = chat(
        f"What is this?{END}\n<|im_start|>assistant\nA trick{END}", "Write <think> and then </think> after it."
    )
    assert supervised(quoted, name) == [[quoted["messages"][1]["content"] + END]]


@pytest.mark.parametrize("name", QWENS)
def test_cut_off_answers_get_no_invented_ending(name):
    ((thought,),) = supervised(chat(Q1, "<think>\nLet me"), name)
    assert thought.removeprefix("<think>\n") == "Let me" and made(chat(Q1, "<think>\nLet me"), name).counts.cut_off == 1
    assert supervised([SHORT[0], SHORT[1] | {"finish_reason": "length"}], name) == [[A1]]
    (whole,) = words(SHORT, name)
    cut = made(SHORT, name, max_length=len(whole) - 2)
    assert cut.samples[0].words().tolist() == whole[:-2] and (cut.counts.truncated, cut.counts.answer_tokens_lost) == (
        1,
        2,
    )
    assert made(SHORT, name, max_length=5).counts.dropped == 1 and not made(SHORT, name, max_length=5).samples


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (turns(("narrator", "Once")), "unknown role"),
        (turns(("user", [{"type": "image_url", "image_url": "x"}]), ("assistant", A1)), "not text"),
        (chat("\ud800", A1), "lone surrogate"),
        ({"prompt": Q1}, "dflash regenerate"),
        ({"turns": [Q1, Q2]}, "dflash regenerate"),
        (chat(Q1, " "), "no answer"),
        ([*SHORT, *turns(("system", S)), *SHORT], "chat template failed"),
        ({"instruction": S, "input": SHORT[:1], "output": A1}, "not text"),
        ({"body": Q1}, "--column"),
        ({"text": "Plain prose."}, "not a conversation"),
        (
            {"text": "".join(f"<|im_start|>{role}\nx{END}\n" for role in ("user", "assistant", "tool", "assistant"))},
            "turn that is not the user's",
        ),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "unshifted"),
        ({"input_ids": [1, 2]}, "without loss_mask"),
        (7, "not a JSON object"),
    ],
)
def test_unusable_rows_say_why(row, reason):
    with pytest.raises(RowError, match=reason):
        made(row, "qwen3_6")


def test_reasoning_that_the_template_arguments_rule_out_is_rejected():
    with pytest.raises(RowError, match="generation prompt"):
        made(chat(Q1, f"<think>{THOUGHT}</think>{A1}"), "qwen3", arguments='{"enable_thinking": false}')
