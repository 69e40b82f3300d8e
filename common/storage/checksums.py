"""The checksum of files and settings: 64-bit XXH3, in hexadecimal."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from .files import Bytes, stream


def checksum(parts: Iterable[Bytes]) -> str:
    """A CRC would not do: over chunks that end in their own CRC, as a shard's do, it ignores their content."""
    state = xxhash.xxh3_64()
    for part in parts:
        state.update(part)
    return state.hexdigest()


def file_checksum(path: Path) -> str:
    return checksum(stream(path))


def json_checksum(content: Any) -> str:
    return checksum([json.dumps(content, sort_keys=True).encode()])
