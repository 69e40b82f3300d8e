"""Users' text, made safe to show. Raw control characters could move the cursor, retitle the window or hide words."""

import re

UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f"  # C0, but for tab and newline
    r"\x7f-\x9f"  # delete, and C1
    r"\u202a-\u202e\u2066-\u2069"  # what overrides the direction of text
    r"\ud800-\udfff]"  # lone surrogates, which no terminal's encoding has
)


def without_queries(text: str) -> str:
    """The query of a URL may hold a key."""
    return re.sub(r"(://[^\s?]*\?)[^\s)']+", r"\1...", text)


def printable(text: str) -> str:
    """Such characters are spelled as in a Python string."""
    return UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
