"""`regenerate` at a size that takes a moment, and prompts for it."""

from dflash_pipeline.api import RegenerateSettings, regenerate

from .chats import chat, read_rows, write_rows

TINY_ANSWERS = {"max_new_tokens": 6, "devices": "cpu"}
PROMPTS = [
    {"prompt": "the cat"},
    {"turns": ["two red hats and a dog", "we sang"]},
    chat("old songs", "stale", "far", "stale"),
]
TOOL_CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo", "days": 2}}}


def regenerate_to(out, target, data, **options):
    return regenerate(RegenerateSettings(target=target, data=data, out=out, **TINY_ANSWERS | options))


def write_numbered_prompts(path, count):
    return write_rows(path, [{"prompt": str(number)} for number in range(count)])


def conversations_in(path):
    return [row["messages"] for row in read_rows(path)]
