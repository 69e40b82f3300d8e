"""Rendered text back to the conversation that it came from, so that it is split and masked like any other."""

from contextlib import suppress
from dataclasses import dataclass

from dflash_pipeline.common.errors import RowError

from .conversation import Conversation, Message
from .limits import require_short_text
from .messages import parse_message
from .template import ANSWER, QUESTION, ChatTemplate

SYSTEM = "PROBE0PROBE"
FOLLOW_UP = "PROBE3PROBE"


@dataclass(frozen=True)
class _Transition:
    separator: str  # the text between a message and the next
    next_role: str


class TranscriptParser:
    """Learns the texts between a template's messages by rendering some."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        turns = [Message("user", QUESTION), Message("assistant", ANSWER), Message("user", FOLLOW_UP)]
        plain = template.render(turns)
        self.transitions = {  # by the role that they follow
            "user": _Transition(_between(plain, QUESTION, ANSWER), "assistant"),
            "assistant": _Transition(_between(plain, ANSWER, FOLLOW_UP), "user"),
        }
        user_header = self.transitions["assistant"].separator.removeprefix(template.closing)
        self.openings = {user_header: "user"}  # the texts that can begin a conversation, and whose turn follows
        for thinks in (False, True):  # what the template adds by itself counts as part of the opening
            without_system = template.render(turns, enable_thinking=thinks)
            self.openings[without_system.partition(QUESTION)[0]] = "user"
            with suppress(RowError):  # not every template has a system role
                with_system = template.render([Message("system", SYSTEM), *turns], enable_thinking=thinks)
                self.openings[with_system.partition(SYSTEM)[0]] = "system"
                self.transitions["system"] = _Transition(_between(with_system, SYSTEM, QUESTION), "user")

    def parse(self, text: str) -> Conversation:
        opening = max((opening for opening in self.openings if text.startswith(opening)), key=len, default=None)
        if opening is None or not all(transition.separator for transition in self.transitions.values()):
            raise RowError("the text column is not a conversation in the target's chat template")
        require_short_text(text)
        role = self.openings[opening]
        start = len(opening)
        messages = []
        while (end := text.find(self.transitions[role].separator, start)) >= 0:
            messages.append(parse_message({"role": role, "content": text[start:end]}))
            start = end + len(self.transitions[role].separator)
            role = self.transitions[role].next_role
        last = self._last_message(role, text[start:])
        if last.content or last.reasoning:
            messages.append(last)
        self._require_whole_answers(messages)
        return Conversation(tuple(messages))

    def _last_message(self, role: str, text: str) -> Message:
        if self.template.end_text in text:
            return parse_message({"role": role, "content": text.rpartition(self.template.end_text)[0]})
        return parse_message({"role": role, "content": text, "finish_reason": "length"})

    def _require_whole_answers(self, messages: list[Message]) -> None:
        """An end token inside an answer means that it has swallowed a turn of another role, such as a tool's."""
        if self.template.end_token is None:
            return
        for message in messages:
            if message.role == "assistant" and self.template.end_text in message.reasoning + message.content:
                raise RowError(
                    "an answer in the text column is followed by a turn that is not the user's; give messages"
                )


def _between(text: str, before: str, after: str) -> str:
    return text.partition(before)[2].partition(after)[0]
