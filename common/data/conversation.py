"""A conversation: what every form of row is read into."""

from dataclasses import dataclass
from typing import Any

THINK = "<think>"
END_THINK = "</think>"


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()  # in OpenAI's form, with the arguments as an object
    tool_call_id: str | None = None
    name: str | None = None
    supervised: bool = True
    cut_off: bool = False  # the answer stops before its end

    def plain(self) -> dict[str, Any]:
        """As a chat template takes it."""
        plain: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.reasoning:
            plain["reasoning_content"] = self.reasoning
        if self.tool_calls:
            plain["tool_calls"] = list(self.tool_calls)
        if self.tool_call_id:
            plain["tool_call_id"] = self.tool_call_id
        if self.name:
            plain["name"] = self.name
        return plain


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Rendered:
    """A conversation that the user has put through the chat template already."""

    text: str


@dataclass(frozen=True)
class Tokenized:
    """A conversation that the user has tokenized and masked already."""

    input_ids: list[int]
    loss_mask: list[bool]
