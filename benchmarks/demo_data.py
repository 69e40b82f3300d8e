"""Writes cli/demo.jsonl: the demo target's greedy answers to small programming requests made from word lists."""

import json
import random
import tempfile
from itertools import product
from pathlib import Path

from dflash_pipeline.api import RegenerateSettings, regenerate
from dflash_pipeline.cli.demo import DATA, TARGET

PROMPTS, ANSWER_TOKENS = 300, 64
ACTIONS = [
    "returns the sum of",
    "returns the product of",
    "counts",
    "returns the largest of",
    "returns the smallest of",
    "removes",
    "sorts",
    "returns the average of",
    "prints",
    "doubles",
    "squares",
    "returns the first of",
]
OBJECTS = [
    "numbers",
    "even numbers",
    "odd numbers",
    "positive numbers",
    "negative numbers",
    "unique numbers",
    "prime numbers",
    "integers",
    "values",
    "multiples of three",
    "numbers above ten",
]
PLACES = ["a list", "a tuple", "a set", "an array"]


def main() -> None:
    requests = random.Random(0).sample(list(product(ACTIONS, OBJECTS, PLACES)), PROMPTS)
    with tempfile.TemporaryDirectory() as folder:
        prompts, answers = Path(folder, "prompts.jsonl"), Path(folder, "answers.jsonl")
        texts = ["Write a Python function that {} the {} in {}.".format(*request) for request in requests]
        prompts.write_text("".join(json.dumps({"system": "Be brief.", "prompt": text}) + "\n" for text in texts))
        options = {"temperature": 0, "max_new_tokens": ANSWER_TOKENS, "batch_size": 128}
        regenerate(RegenerateSettings(target=TARGET, data=[prompts], out=answers, **options))
        rows = [{"messages": json.loads(line)["messages"]} for line in answers.read_text().splitlines()]
    DATA.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
