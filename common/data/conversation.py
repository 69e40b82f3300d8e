"""A row in any of the known forms to one Conversation."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from dflash_pipeline.common.errors import RowError

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("instruction", "prompt", "question", "query", "input")
ANSWER_COLUMNS = ("completion", "response", "output", "answer")
FORM_COLUMNS = (*MESSAGE_COLUMNS, *PROMPT_COLUMNS, "turns", "text", "input_ids")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thinking_content")
SYSTEM_COLUMNS = ("system", "system_prompt")
EXTRA_COLUMNS = (*REASONING_KEYS, *SYSTEM_COLUMNS, "context", "history", "tools", "loss_mask", "labels")
KNOWN_COLUMNS = (*FORM_COLUMNS, *ANSWER_COLUMNS, *EXTRA_COLUMNS)
# Under a reasoning key, some data sets say whether or how hard the model thought, and not what.
SWITCH_WORDS = ("on", "off", "true", "false", "yes", "no", "none", "0", "1", "low", "medium", "high")
TEXT_PARTS = ("text", "input_text", "output_text")
THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()  # in OpenAI's form, with the arguments as an object
    tool_call_id: str | None = None
    name: str | None = None
    supervised: bool = True
    cut_off: bool = False  # the answer stops before its end

    def plain(self) -> dict[str, Any]:
        """As a chat template takes it."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": list(self.tool_calls)}
        extras |= {"tool_call_id": self.tool_call_id or "", "name": self.name or ""}
        return {"role": self.role, "content": self.content} | {key: value for key, value in extras.items() if value}


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Rendered:
    text: str


@dataclass(frozen=True)
class Tokenized:
    input_ids: list[int]
    loss_mask: list[bool]


def column_name(name: str) -> str:
    return name.strip().lower()


def parse_row(content: Any, renames: dict[str, str]) -> Conversation | Rendered | Tokenized:
    """`content` is JSON text or its value. `renames` maps the user's column names to known ones."""
    try:
        return _parse_row(_loads(content, "JSON") if isinstance(content, str) else content, renames)
    except RecursionError:
        raise RowError("the row is nested too deeply") from None


def _parse_row(value: Any, renames: dict[str, str]) -> Conversation | Rendered | Tokenized:
    value = {"messages": value} if isinstance(value, list) else value
    if not isinstance(value, dict):
        raise RowError("the row is not a JSON object")
    row = _named(value, renames)
    if column := next((name for name in MESSAGE_COLUMNS if name in row), None):
        messages = _messages(_list(row[column], column))
    elif "input_ids" in row:
        return _tokenized(row)
    elif any(name in row for name in PROMPT_COLUMNS) and ("text" not in row or _first(row, ANSWER_COLUMNS)):
        messages = _from_columns(row)
    elif "turns" in row:
        turns = _list(row["turns"], "turns")
        messages = [Message("user", turn) if isinstance(turn, str) else parse_message(turn) for turn in turns]
    elif "text" in row:
        return Rendered(_text(row["text"]))
    else:
        raise RowError(f"no known columns among {', '.join(list(value)[:8])}; name yours with --column")
    if not messages:
        raise RowError("the conversation is empty")
    if (system := _first(row, SYSTEM_COLUMNS)) and messages[0].role != "system":
        messages.insert(0, Message("system", _text(system)))
    return Conversation(tuple(messages), [_tool(tool) for tool in _list(row.get("tools") or [], "tools")] or None)


def _named(value: dict[str, Any], renames: dict[str, str]) -> dict[str, Any]:
    """The row under known names. A column that the user named displaces those that would compete with it."""
    row = {column_name(key): item for key, item in value.items()}
    chosen = {known: row.pop(theirs) for theirs, known in renames.items() if theirs in row}
    for name in chosen:
        rivals = [name, *next((g for g in (ANSWER_COLUMNS, REASONING_KEYS, SYSTEM_COLUMNS) if name in g), ())]
        if name in (*FORM_COLUMNS, *ANSWER_COLUMNS):
            rivals += [*MESSAGE_COLUMNS, "turns", "text", "input_ids"]
        if name in FORM_COLUMNS and name != "input":  # which may be the prompt's second half
            rivals += [rival for rival in PROMPT_COLUMNS if rival != "input" or name not in PROMPT_COLUMNS]
        row = {key: item for key, item in row.items() if key not in rivals}
    return {key: item for key, item in (row | chosen).items() if item is not None}


def _from_columns(row: dict[str, Any]) -> list[Message]:
    history = _list(row.get("history") or [], "history")
    if all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [
            {"role": role, "content": text} for pair in history for role, text in zip(("user", "assistant"), pair)
        ]
    prompt, answer = _first(row, PROMPT_COLUMNS), _first(row, ANSWER_COLUMNS)
    if prompt is None:
        raise RowError("the prompt is empty")
    for name in ("input", "context"):
        if (more := _first(row, [name])) is None or (name == "context" and not isinstance(more, str)):
            continue
        if isinstance(prompt, str) and not _is_messages(prompt):
            repeated = not row.get("instruction") and _text(more) in prompt
            prompt = prompt if repeated else f"{prompt}\n{_text(more)}"
    earlier = [*_messages(history), *_turns(prompt, {"role": "user"})]
    reasoning = {key: row.get(key) for key in REASONING_KEYS}
    return earlier if answer is None else earlier + _turns(answer, {"role": "assistant", **reasoning})


def _turns(value: Any, defaults: dict[str, Any]) -> list[Message]:
    """A column that holds either one message's content or a list of messages."""
    if isinstance(value, str) and _is_messages(value):
        try:
            value = json.loads(value)
        except ValueError:  # text that merely starts like a list of messages
            return [parse_message(defaults | {"content": value})]
    items = value if isinstance(value, list) else [value]
    if all(isinstance(item, dict) and {"role", "from"} & {key.lower() for key in item} for item in items):
        return _messages(items)
    return [parse_message(defaults | {"content": value})]


def _is_messages(text: str) -> bool:
    return bool(re.match(r'\s*\[\s*\{\s*"(role|from|content|value)"', text))


def _messages(items: list[Any]) -> list[Message]:
    return [parse_message(item) for item in items]


def parse_message(item: Any) -> Message:
    if not isinstance(item, dict):
        raise RowError("a message is not an object")
    entry = {key.lower(): value for key, value in item.items() if value is not None}
    speaker = str(entry.get("role", entry.get("from", ""))).strip().lower()
    if (role := ROLES.get(speaker)) is None:
        raise RowError(f"unknown role ({speaker[:40]!r})")
    content = entry.get("content", entry.get("value"))
    calls = entry.get("tool_calls") or entry.get("function_call")
    if speaker == "function_call":
        content, calls = "", content
    if role != "assistant":
        if content is None:
            raise RowError(f"a {role} message has no content")
        if role == "tool" and not isinstance(content, str) and not _is_parts(content):
            content = json.dumps(content, ensure_ascii=False)
        return Message(role, _text(content), tool_call_id=entry.get("tool_call_id"), name=entry.get("name"))
    weights = [entry[key] for key in ("loss", "loss_mask", "weight") if key in entry]
    thoughts = [key for key in REASONING_KEYS if key in entry and str(entry[key]).strip().lower() not in SWITCH_WORDS]
    message = Message(
        role,
        _text("" if content is None else content),
        _text(_first(entry, thoughts) or "").strip("\n"),
        tuple(_tool_call(call) for call in _list(calls or [], "tool_calls")),
        supervised=all(str(weight).strip().lower() not in ("false", "0", "0.0") for weight in weights),
        cut_off=entry.get("finish_reason") == "length",
    )
    return _separate_reasoning(message)


def _separate_reasoning(message: Message) -> Message:
    """Moves inline reasoning out of the content. Tags that an answer merely quotes stay where they are."""
    opened = message.content.lstrip().startswith(THINK)
    thought, closed, rest = message.content.partition(END_THINK)
    if not opened and (not closed or THINK in thought or message.reasoning):
        return message
    thought = thought.lstrip().removeprefix(THINK) if opened else thought
    reasoning = thought.strip("\n") if thought.strip() else message.reasoning
    return replace(message, reasoning=reasoning, content=rest.lstrip("\n"), cut_off=message.cut_off or not closed)


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, int | float) and not isinstance(content, bool):
        return str(content)
    parts: list[Any] = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict) and part.get("type", "text") not in TEXT_PARTS:
            raise RowError(f"the content has a part that is not text ({str(part['type'])[:40]})")
        parts.append(part.get("text") if isinstance(part, dict) else part)
        if not isinstance(parts[-1], str):
            raise RowError("the content is not text")
    return "".join(parts)


def _tool(tool: Any) -> dict[str, Any]:
    """A tool in OpenAI's wrapper, which is how a server hands it to the template."""
    tool = _object(tool, "tools")
    function = dict(_object(tool.get("function", tool), "tools"))
    if "function" not in tool:
        function.pop("type", None)
    if isinstance(function.get("parameters"), str):
        function["parameters"] = _object(function["parameters"], "tools")
    return {"type": "function", "function": function}


def _tool_call(call: Any) -> dict[str, Any]:
    call = _object(call, "tool_calls")
    function = _object(call.get("function", call), "tool_calls")
    if not isinstance(function.get("name"), str):
        raise RowError("a tool call has no name")
    arguments = _object(function.get("arguments") or {}, "arguments")
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tokenized(row: dict[str, Any]) -> Tokenized:
    ids = _list(row["input_ids"], "input_ids")
    if "loss_mask" in row:
        mask = [bool(value) for value in _list(row["loss_mask"], "loss_mask")]
    elif "labels" in row:
        labels = _list(row["labels"], "labels")
        if any(label not in (-100, token) for label, token in zip(labels, ids)):
            raise RowError("labels must equal input_ids, unshifted, or be -100")
        mask = [label != -100 for label in labels]
    else:
        raise RowError("input_ids come without loss_mask or labels")
    if len(mask) != len(ids) or not all(type(token) is int for token in ids):
        raise RowError("input_ids must be integers, and as many as in loss_mask or labels")
    attended = _list(row.get("attention_mask") or [1] * len(ids), "attention_mask")
    if len(attended) != len(ids):
        raise RowError("attention_mask and input_ids differ in length")
    return Tokenized([t for t, real in zip(ids, attended) if real], [m for m, real in zip(mask, attended) if real])


def _first(row: dict[str, Any], names: Iterable[str]) -> Any:
    return next((row[name] for name in names if row.get(name) not in (None, "", [])), None)


def _loads(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise RowError(f"invalid {what} ({error})") from None


def _list(value: Any, name: str) -> list[Any]:
    value = _loads(value, f"JSON in {name}") if isinstance(value, str) else value
    if not isinstance(value, list | dict):
        raise RowError(f"{name} is not a list")
    return value if isinstance(value, list) else [value]


def _object(value: Any, name: str) -> dict[str, Any]:
    value = _loads(value, f"JSON in {name}") if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise RowError(f"expected an object in {name}")
    return value
