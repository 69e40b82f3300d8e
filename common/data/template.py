"""The target's chat template: a conversation to the text and the tokens that a server would build."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from dflash_pipeline.common.errors import RowError, UserError
from dflash_pipeline.common.storage.checksums import json_checksum

from .conversation import Conversation, Message
from .limits import require_short_text
from .values import require_unicode

# What a template does is found out by rendering these, and looking for them in the text.
QUESTION = "PROBE1PROBE"
ANSWER = "PROBE2PROBE"
THOUGHT = "PROBE4PROBE"


class ChatTemplate:
    def __init__(self, tokenizer: Any, jinja: str | None = None, arguments: dict[str, Any] | None = None) -> None:
        """`jinja` replaces the tokenizer's own template, and `arguments` go to every rendering."""
        self.tokenizer = tokenizer
        self.arguments = arguments or {}
        self._replacement = jinja
        self.jinja = jinja or tokenizer.chat_template
        if not self.jinja:
            raise UserError("The target has no chat template. Give one with --chat-template.")
        special_tokens = tokenizer.special_tokens_map
        self._variables = {name: text for name, text in special_tokens.items() if name in str(self.jinja)}

        self.backend = tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: number for number, token in added.items()}
        self.encode_recurring = lru_cache(16)(self.encode)  # for text that many rows share

        exchange = self._render_plain_exchange()
        self.keeps_reasoning = THOUGHT in exchange
        self.closing = exchange.partition(ANSWER)[2]  # all that follows an answer, such as "<|im_end|>\n"
        self.end_text = self.closing  # as much of it as the target generates, such as "<|im_end|>"
        self.end_token: int | None = None
        if end := self._first_added_token(self.closing):
            self.end_text = self.closing.partition(end)[0] + end
            self.end_token = self.added_tokens[end]
        # The added tokens that the template itself writes. Text splits into tokens independently on either side.
        opening = self.render([Message("user", QUESTION)], prompt=True)
        self.marks = tuple(text for text in self.added_tokens if text in exchange + opening)

    def __reduce__(self) -> tuple[type, tuple]:
        return ChatTemplate, (self.tokenizer, self._replacement, self.arguments)

    def _render_plain_exchange(self) -> str:
        try:
            exchange = self.render([Message("user", QUESTION), Message("assistant", ANSWER, THOUGHT)])
        except RowError as error:
            raise UserError(f"The chat template cannot render a plain exchange: {error}") from None
        if ANSWER not in exchange:
            raise UserError("The chat template does not render the assistant's answers. Give one with --chat-template.")
        return exchange

    def _first_added_token(self, text: str) -> str | None:
        """Of several that start at the same place, the longest."""
        present = [token for token in self.added_tokens if token in text]
        return min(present, key=lambda token: (text.find(token), -len(token)), default=None)

    def fingerprints(self) -> dict[str, str]:
        return {"template": json_checksum(self.jinja), "vocabulary": json_checksum(self.backend.get_vocab())}

    def render(self, messages: Sequence[Message], tools: Any = None, prompt: bool = False, **defaults: Any) -> str:
        """With `prompt`, the text ends in the generation prompt. The user's template arguments win over `defaults`."""
        try:
            # What apply_chat_template calls, without its preparation, which takes as long as a short chat's tokens.
            rendered = render_jinja_template(
                [[message.plain() for message in messages]],
                tools=tools,
                chat_template=self.tokenizer.get_chat_template(self._replacement, tools),
                add_generation_prompt=prompt,
                **(self._variables | defaults | self.arguments),
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RowError(f"the chat template failed ({error})") from None
        texts = rendered[0]
        require_short_text(texts[0])
        return texts[0]

    def render_prompt(self, conversation: Conversation) -> str:
        """The text from which the target would generate the conversation's next answer."""
        text = self.render(conversation.messages, conversation.tools, prompt=True)
        require_unicode(text)
        return text

    def encode(self, text: str) -> list[int]:
        require_unicode(text)
        return self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def encode_prompt(self, text: str, context_length: int) -> list[int]:
        ids = self.encode(text)
        if len(ids) >= context_length:
            raise RowError("the prompt is longer than the target's context")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)
