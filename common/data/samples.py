"""A conversation to samples, in which each supervised answer follows exactly the prompt that a server would build."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from dflash_pipeline.common.cache.entries import token_words
from dflash_pipeline.common.errors import RowError
from dflash_pipeline.common.storage.checksums import checksum

from .conversation import END_THINK, Conversation, Message, Tokenized
from .template import ChatTemplate

NO_ANSWER = "no answer to learn from; `dflash regenerate` answers bare prompts"
Counts = defaultdict[str, int]


@dataclass(frozen=True)
class Samples:
    """What one row gave."""

    words: list[np.ndarray]  # the token words of each sample
    group: int  # a hash of everything but the answers: rows that share it are held out together or not at all
    counts: Counts


@dataclass
class _Draft:
    ids: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)


def make_samples(row: Conversation | Tokenized, template: ChatTemplate, max_length: int, last_only: bool) -> Samples:
    counts: Counts = defaultdict(int)
    if isinstance(row, Tokenized):
        drafts = [_Draft(row.input_ids, [False, *row.loss_mask[1:]])] if any(row.loss_mask[1:]) else []
        questions: list = [token for token, supervised in zip(row.input_ids, row.loss_mask) if not supervised]
    else:
        drafts = _render_answers(row, template, last_only, counts)
        questions = [message.content for message in row.messages if message.role != "assistant"]
    if not drafts:
        raise RowError("the chat template does not render tool calls" if counts["unrendered_calls"] else NO_ANSWER)
    words = []
    for draft in drafts:
        mask = bytes(draft.mask)
        counts["answer_tokens_lost"] += (lost := mask.count(1, max_length))
        if not (length := mask.rfind(1, 0, max_length) + 1):  # nothing after the last supervised token is looked at
            counts["dropped"] += 1
            continue
        counts["truncated"] += lost > 0
        counts["answer_tokens"] += mask.count(1) - lost
        words.append(token_words(np.array(draft.ids[:length], np.uint32), np.frombuffer(mask, bool, length)))
    if len(words) > 1:
        counts.update(split=1, split_tokens=sum(map(len, words[:-1])))
    return Samples(words, int(checksum([ascii(questions).encode()]), 16), counts)


def _render_answers(row: Conversation, template: ChatTemplate, last_only: bool, counts: Counts) -> list[_Draft]:
    messages = row.messages
    asked = next((turn for turn, message in enumerate(messages) if message.role == "user"), len(messages))
    turns = [t for t in range(asked, len(messages)) if messages[t].role == "assistant" and messages[t].supervised]
    drafts: list[_Draft] = []
    known_text, known_ids = "", list[int]()  # text that is tokenized already, and ends in the end-of-turn token
    for turn in turns[-1:] if last_only else turns:
        if (texts := _prompt_and_answer(row, turn, template, counts)) is None:
            continue
        prompt, answer = texts
        if not (known_text and prompt.startswith(known_text)):  # many rows share their first turn, the system prompt
            known_text = prompt[: prompt.find(template.end_text) + len(template.end_text)]
            known_ids = template.encode_shared(known_text)
        if known_ids[-1:] == [template.end_token]:
            prompt_ids = known_ids + template.encode(template.decode(known_ids[-1:]) + prompt[len(known_text) :])[1:]
        else:
            prompt_ids = template.encode(prompt)
        answer_ids, seamless = _encode_answer(template, prompt, answer)
        if not drafts or prompt_ids[: len(drafts[-1].ids)] != drafts[-1].ids:
            drafts.append(_Draft())
        draft = drafts[-1]
        draft.mask += [False] * (len(prompt_ids) - len(draft.ids)) + [True] * len(answer_ids)
        draft.ids = known_ids = prompt_ids + answer_ids
        known_text = prompt + answer if seamless and answer_ids[-1] == template.end_token else ""
    return drafts


def _prompt_and_answer(row: Conversation, turn: int, template: ChatTemplate, counts: Counts) -> tuple[str, str] | None:
    """The text before an answer and the answer's own, or None if there is nothing in it to learn."""
    before, message = row.messages[:turn], row.messages[turn]
    if message.reasoning and not template.keeps_reasoning:
        counts["unrendered_reasoning"] += 1
        message = replace(message, reasoning="")
    if not (message.content.strip() or message.reasoning or message.tool_calls):
        return None
    thinks = bool(message.reasoning)
    prompt = template.render(before, row.tools, prompt=True, enable_thinking=thinks)
    answer = _after(prompt, template, (*before, message), row, thinks)
    if not all(call["function"]["name"] in answer for call in message.tool_calls):
        counts["unrendered_calls"] += 1
        return None
    if answer.endswith(template.closing):
        answer = answer.removesuffix(template.closing) + ("" if message.cut_off else template.end_text)
    if message.cut_off:
        counts["cut_off"] += 1
        if not message.content and not message.tool_calls and END_THINK in answer:
            answer = answer.rpartition(END_THINK)[0].rstrip("\n")  # the template closed a thought that never ended
    return (prompt, answer) if answer else None


def _after(prompt: str, template: ChatTemplate, messages: tuple[Message, ...], row: Conversation, thinks: bool) -> str:
    message = messages[-1]
    if not thinks and END_THINK in message.content and template.keeps_reasoning:
        # A quoted closing tag would make the template take the start of the answer for reasoning.
        messages = (*messages[:-1], replace(message, reasoning="\n"))
    text = template.render(messages, row.tools, enable_thinking=thinks)
    if not text.startswith(prompt):
        raise RowError("the answer does not follow the template's generation prompt; check --template-args")
    return text[len(prompt) :]


def _encode_answer(template: ChatTemplate, prompt: str, answer: str) -> tuple[list[int], bool]:
    """The answer's tokens, and whether prompt and answer would give the same ones when tokenized as one text.

    They do not when, say, a newline merges across the boundary. The prompt's tokens stand, as they do in a server.
    """
    header = prompt[max([0, *(prompt.rfind(mark) for mark in template.marks)]) :]
    header_ids, joint = template.encode_shared(header), template.encode(header + answer)
    if joint[: len(header_ids)] == header_ids:
        return joint[len(header_ids) :], True
    return template.encode(answer), False
