"""What `inspect` says about a cache."""

import torch

from dflash_pipeline.api import inspect
from support.chats import read_rows, write_rows
from support.commands import dflash, extract_to
from support.targets import load_target


def test_answers_that_the_target_did_not_write_are_noticed(tmp_path, cache, target):
    assert "dflash regenerate" in dflash("inspect", cache).stdout

    prompt = [5, 6, 7]
    ids = load_target(target).generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[0].tolist()
    mask = [0] * len(prompt) + [1] * (len(ids) - len(prompt))
    own_answers = write_rows(tmp_path / "own.jsonl", [{"input_ids": ids, "loss_mask": mask}])
    assert extract_to(tmp_path / "cache", target, own_answers).agreement == 1
    assert "regenerate" not in dflash("inspect", tmp_path / "cache").stdout


def test_inspect_shows_a_samples_supervised_text(cache, data):
    (shown,) = inspect(cache, sample=20).shown
    messages = read_rows(data)[shown.line - 1]["messages"]
    answers = [message["content"] + "<|im_end|>" for message in messages if message["role"] == "assistant"]
    assert [text for text, supervised in shown.spans if supervised] == answers
    assert f"⟦{answers[0]}⟧" in dflash("inspect", cache, "--sample", 20).stdout
    assert "samples 0 to 59" in dflash("inspect", cache, "--sample", 60).stderr
