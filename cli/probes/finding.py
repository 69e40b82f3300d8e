"""What a probe found."""

from typing import NamedTuple

CAUSE_CHARACTERS = 500


class Finding(NamedTuple):
    ok: bool
    text: str


def failed(subject: str, error: BaseException) -> Finding:
    return Finding(False, f"{subject} FAILED: {type(error).__name__}: {str(error).strip()[:CAUSE_CHARACTERS]}")
