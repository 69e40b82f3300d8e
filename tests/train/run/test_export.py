import shutil

import safetensors.torch
import torch

from support.commands import dflash
from support.results import files_of


def test_the_export_is_bf16_with_a_card_and_commands(tmp_path, run, target):
    result = dflash("export", run, "--out", tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert {weight.dtype for weight in weights.values()} == {torch.bfloat16}
    card = (tmp_path / "README.md").read_text()
    for command in ('"num_speculative_tokens": 3', "--speculative-num-draft-tokens 4", "--spec-draft-n-max 3"):
        assert command in result.stdout and command in card
    assert str(target) in card and "`optimizer` | muon" in card and "held-out samples is **1." in card


def test_an_export_never_overwrites_other_files(tmp_path, run, target):
    copy = shutil.copytree(target, tmp_path / "target")
    assert "holds something other" in dflash("export", run, "--out", copy).stderr
    assert files_of(copy) == files_of(target)
    assert "no intact checkpoint" in dflash("export", tmp_path, "--out", tmp_path / "new").stderr
