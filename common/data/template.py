"""The target's chat template: conversations to the text and tokens that a server would build, and text back again."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from dflash_pipeline.common.errors import RowError, UserError
from dflash_pipeline.common.settings import DataSettings
from dflash_pipeline.common.storage.checksums import json_checksum
from dflash_pipeline.common.target.weights import load_tokenizer

from .conversation import Conversation, Message, parse_message

SYSTEM, USER, ANSWER, FOLLOW_UP, THOUGHT = (f"PROBE{n}PROBE" for n in range(5))  # marks to find in rendered text


class ChatTemplate:
    def __init__(self, tokenizer: Any, source: str | None = None, arguments: dict[str, Any] | None = None) -> None:
        self.tokenizer, self.arguments = tokenizer, arguments or {}
        self.source = source or tokenizer.chat_template
        if not self.source:
            raise UserError("The target has no chat template. Give one with --chat-template.")
        self._custom = source
        self._special_tokens = {k: v for k, v in tokenizer.special_tokens_map.items() if k in str(self.source)}
        self.backend = tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.added = {token.content: number for number, token in self.backend.get_added_tokens_decoder().items()}
        self.encode_shared = lru_cache(16)(self.encode)  # for text that recurs from row to row
        try:
            exchange = self.render([Message("user", USER), Message("assistant", ANSWER, THOUGHT)])
        except RowError as error:
            raise UserError(f"The chat template cannot render a plain exchange: {error}") from None
        if ANSWER not in exchange:
            raise UserError("The chat template does not render the assistant's answers. Give one with --chat-template.")
        self.keeps_reasoning = THOUGHT in exchange
        self.closing = exchange.partition(ANSWER)[2]  # what follows an answer, such as "<|im_end|>\n"
        ends = sorted((self.closing.find(text), -len(text), text) for text in self.added if text in self.closing)
        self.end_token = self.added[ends[0][2]] if ends else None
        self.end_text = self.closing[: ends[0][0] + len(ends[0][2])] if ends else self.closing
        # The added tokens that the template itself writes. Text splits into tokens independently on either side.
        opening = self.render([Message("user", USER)], prompt=True)
        self.marks = tuple(text for text in self.added if text in exchange + opening)

    @classmethod
    def load(cls, settings: DataSettings) -> "ChatTemplate":
        try:
            arguments = json.loads(settings.template_args or "{}")
            if not isinstance(arguments, dict):
                raise ValueError("it is not an object")
        except ValueError as error:
            raise UserError(f'--template-args must be JSON like {{"enable_thinking": false}}: {error}') from None
        try:
            source = Path(settings.chat_template).read_text("utf-8-sig") if settings.chat_template else None
        except (OSError, UnicodeError) as error:
            raise UserError(f"Cannot read --chat-template: {error}") from None
        return cls(load_tokenizer(settings.target), source, arguments)

    def fingerprints(self) -> dict[str, str]:
        return {"template": json_checksum(self.source), "vocabulary": json_checksum(self.backend.get_vocab())}

    def render(self, messages: Sequence[Message], tools: Any = None, prompt: bool = False, **defaults: Any) -> str:
        """With `prompt`, the text ends in the generation prompt. The user's template arguments win over `defaults`."""
        try:
            # What apply_chat_template calls, without its preparation, which takes as long as a short chat's tokens.
            return render_jinja_template(
                [[message.plain() for message in messages]],
                tools=tools,
                chat_template=self.tokenizer.get_chat_template(self._custom, tools),
                add_generation_prompt=prompt,
                **self._special_tokens | defaults | self.arguments,
            )[0][0]
        except Exception as error:  # a template is a program, and may raise anything
            raise RowError(f"the chat template failed ({error})") from None

    def encode(self, text: str) -> list[int]:
        require_text(text)
        return self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    @cached_property
    def _separators(self) -> tuple[dict[str, str], dict[str, tuple[str, str]]]:
        """The role after each text that can open a conversation; and for each role, the next and the text between."""
        turns = [Message("user", USER), Message("assistant", ANSWER), Message("user", FOLLOW_UP)]
        plain = self.render(turns)
        between = {"user": ("assistant", _between(plain, USER, ANSWER))}
        between["assistant"] = "user", _between(plain, ANSWER, FOLLOW_UP)
        openings = {between["assistant"][1].removeprefix(self.closing): "user"}
        for thinks in (False, True):  # what the template adds by itself counts as part of the opening
            openings[self.render(turns, enable_thinking=thinks).partition(USER)[0]] = "user"
            with suppress(RowError):  # not every template has a system role
                full = self.render([Message("system", SYSTEM), *turns], enable_thinking=thinks)
                openings[full.partition(SYSTEM)[0]] = "system"
                between["system"] = "user", _between(full, SYSTEM, USER)
        return openings, between

    def parse(self, text: str) -> Conversation:
        """The conversation that rendered as `text`, so that it is split and masked like any other."""
        openings, between = self._separators
        opening = max(filter(text.startswith, openings), key=len, default=None)
        if opening is None or not all(separator for _, separator in between.values()):
            raise RowError("the text column is not a conversation in the target's chat template")
        role, text, messages = openings[opening], text[len(opening) :], []
        while True:
            following, separator = between[role]
            content, found, text = text.partition(separator)
            if not found:
                break
            messages.append(parse_message({"role": role, "content": content}))
            role = following
        ended = self.end_text in content
        content = content.rpartition(self.end_text)[0] if ended else content
        last = parse_message({"role": role, "content": content, "finish_reason": None if ended else "length"})
        answers = [m for m in (*messages, last) if m.role == "assistant"]
        if self.end_token is not None and any(self.end_text in m.reasoning + m.content for m in answers):
            raise RowError("an answer in the text column is followed by a turn that is not the user's; give messages")
        return Conversation((*messages, last) if last.content or last.reasoning else tuple(messages))


def require_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError("the text has a lone surrogate, or bytes that are not UTF-8; save it as UTF-8") from None


def _between(text: str, before: str, after: str) -> str:
    return text.partition(before)[2].partition(after)[0]
