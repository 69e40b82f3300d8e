import pytest

from support.chats import chat, chats, read_rows, write_rows
from support.commands import extract_to, train_to

pytestmark = pytest.mark.gpu


def test_both_lengths_of_pack_are_warmed_and_a_kept_context_trains(tmp_path, target):
    long_rows = [chat(f"{'a cat ' * 200}{number}", "the dog ran " * 150) for number in range(4)]
    data = write_rows(tmp_path / "data.jsonl", [*chats(30), *long_rows])
    options = {"max_length": 2048, "shard_tokens": None, "val_fraction": 0.3, "keep_context": 64, "compile": False}
    extract_to(tmp_path / "cache", target, data, devices="0", **options)
    train_to(tmp_path / "run", tmp_path / "cache", devices="0", pack_tokens=256, anchors=32, epochs=2)
    steps = read_rows(tmp_path / "run/metrics.jsonl")
    assert steps[-1]["skipped"] == 0 and steps[-1]["loss"] < steps[0]["loss"]
    assert max(step["tokens_per_second"] * step["seconds"] for step in steps) > 3 * 256
