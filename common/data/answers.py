"""One answer of a conversation as text: the prompt that a server would have built, and what the target generated."""

from dataclasses import dataclass, replace

from dflash_pipeline.common.errors import RowError

from .conversation import END_THINK, Conversation, Message
from .counts import Counts
from .template import ChatTemplate


@dataclass(frozen=True)
class Exchange:
    prompt: str
    answer: str


def supervised_turns(conversation: Conversation) -> list[int]:
    """Which messages are answers to learn from. A greeting before the user has spoken is not."""
    turns = []
    user_has_spoken = False
    for turn, message in enumerate(conversation.messages):
        if message.role == "user":
            user_has_spoken = True
        elif message.role == "assistant" and message.supervised and user_has_spoken:
            turns.append(turn)
    return turns


def render_exchange(conversation: Conversation, turn: int, template: ChatTemplate, counts: Counts) -> Exchange | None:
    """None if the answer has nothing to learn from. What the template leaves out is added to `counts`."""
    earlier = conversation.messages[:turn]
    message = conversation.messages[turn]
    if message.reasoning and not template.keeps_reasoning:
        counts.unrendered_reasoning += 1
        message = replace(message, reasoning="")
    if not (message.content.strip() or message.reasoning or message.tool_calls):
        return None

    thinks = bool(message.reasoning)
    prompt = template.render(earlier, conversation.tools, prompt=True, enable_thinking=thinks)
    whole = template.render([*earlier, _shielded(message, template)], conversation.tools, enable_thinking=thinks)
    if not whole.startswith(prompt):
        raise RowError("the answer does not follow the template's generation prompt; check --template-args")
    answer = whole.removeprefix(prompt)
    if not all(call["function"]["name"] in answer for call in message.tool_calls):
        counts.unrendered_calls += 1
        return None

    if message.cut_off:
        counts.cut_off += 1
        answer = _without_ending(answer, message, template)
    elif answer.endswith(template.closing):
        answer = answer.removesuffix(template.closing) + template.end_text
    return Exchange(prompt, answer) if answer else None


def _shielded(message: Message, template: ChatTemplate) -> Message:
    """A template takes what comes before a quoted closing tag for reasoning, unless the message has its own."""
    if template.keeps_reasoning and not message.reasoning and END_THINK in message.content:
        return replace(message, reasoning="\n")
    return message


def _without_ending(answer: str, message: Message, template: ChatTemplate) -> str:
    """The template ends an answer that was cut off like any other, and closes its thought too."""
    answer = answer.removesuffix(template.closing)
    ended_in_thought = not message.content and not message.tool_calls
    if ended_in_thought and END_THINK in answer:
        return answer.rpartition(END_THINK)[0].rstrip("\n")
    return answer
