"""Small chat data."""

import json
import random
from pathlib import Path

WORDS = "the cat sat on a mat and dog ran far with two red hats while we sang old songs under big trees".split()  # noqa: SIM905
ROLES = ("user", "assistant")


def sentence(rng, low=3, high=12):
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def chat(*texts):
    """The user and the assistant take turns."""
    return {"messages": [{"role": ROLES[turn % 2], "content": text} for turn, text in enumerate(texts)]}


def chats(count, seed=0, longest=30):
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        most_words = [10, longest] * rng.choice([1, 1, 2])
        rows.append(chat(*(sentence(rng, 4, most) for most in most_words)))
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
