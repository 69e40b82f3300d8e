"""Keeping keys out of messages, logs and files. A server's reply may quote the request, key and all."""

import json
import re
from collections.abc import Iterable
from urllib.parse import quote, quote_plus, unquote, unquote_plus

HIDDEN = "[key]"
SHORTEST_KEY = 4  # a shorter value in a query is something like v=1, and hiding it would garble a message
# Keys that are not ours, or that a server has cut short, by their look or by the word before them.
LOOKS_LIKE_A_KEY = re.compile(
    r"""\b(?:sk-|hf_)[\w*.-]{8,}|(?P<label>\bBearer |(?:api[_-]?key|access[_-]?token|password|secret)=)[^\s"'&\\]+""",
    re.IGNORECASE,
)


class Secrets:
    def __init__(self, key: str, queries: Iterable[str]) -> None:
        """Any value in a URL's query may be a key."""
        values = [key] if key else []
        for query in queries:
            for pair in query.split("&"):
                value = pair.split("=", 1)[-1]
                if len(value) >= SHORTEST_KEY:
                    values += [value, unquote(value), unquote_plus(value)]
                elif "=" in pair:
                    values.append(pair)
        spellings = {spelling for value in values for spelling in _spellings(value)}
        self._longest_first = sorted(spellings, key=len, reverse=True)

    def hide(self, text: str) -> str:
        for spelling in self._longest_first:
            text = text.replace(spelling, HIDDEN)
        return LOOKS_LIKE_A_KEY.sub(lambda match: (match["label"] or "") + HIDDEN, text)


def _spellings(value: str) -> set[str]:
    in_json = json.dumps(value)[1:-1]
    return {value, in_json, in_json.replace("/", r"\/"), quote(value), quote(value, safe=""), quote_plus(value)}
