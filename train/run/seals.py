"""Files that carry their own checksum. It shows both that a file is intact and that this program wrote it."""

import json
from typing import Any

from dflash_pipeline.common.storage.checksums import checksum, json_checksum

SEAL = "xxh3"
TOML_COMMENT = "# {}\n"
MARKDOWN_COMMENT = "<!-- {} -->\n"


def sealed_json(content: dict[str, Any]) -> bytes:
    return json.dumps(content | {SEAL: json_checksum(content)}, indent=1).encode()


def is_sealed_json(content: Any) -> bool:
    if not isinstance(content, dict):
        return False
    return content.get(SEAL) == json_checksum({key: value for key, value in content.items() if key != SEAL})


def sealed_text(text: bytes, comment: str) -> bytes:
    """`text` must end with a newline. The seal is one more line."""
    return text + comment.format(f"Written by dflash-pipeline, {SEAL} {checksum([text])}").encode()


def is_sealed_text(data: bytes, comment: str) -> bool:
    seal_bytes = len(sealed_text(b"", comment))
    return data == sealed_text(data[:-seal_bytes], comment)
