import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch
from markdown_it import MarkdownIt

from dflash_pipeline.api import FeatureCache, export
from support.commands import dflash, train_to
from support.results import files_of
from support.runs import reseal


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


def test_the_card_and_the_provenance_name_the_targets_commit(tmp_path, cache):
    copy = shutil.copytree(cache, tmp_path / "cache")
    manifest = replace(FeatureCache.open(copy).manifest, target="owner/model", target_commit="c0ffee")
    (copy / "zarr.json").write_bytes(manifest.to_bytes())
    drafter = Path(train_to(tmp_path / "run", copy, steps=1).exported.drafter)
    card = (drafter / "README.md").read_text()
    assert "base_model: owner/model\n" in card and "commit `c0ffee`" in card
    assert json.loads((drafter / "training.json").read_text())["target"]["commit"] == "c0ffee"


def test_a_targets_name_stays_text_in_the_card_and_the_commands(tmp_path, run):
    name = "/a `b` <i>'$HOME'\n```\n# \x1b[2Jé"
    copy = shutil.copytree(run, tmp_path / "run")
    for state in copy.glob("checkpoints/*/state.json"):
        reseal(state, target={"name": name, "fingerprint": "0"})
    commands = export(copy, tmp_path / "drafter").commands
    card = (tmp_path / "drafter/README.md").read_text()
    assert "\x1b" not in card + "".join(commands.values())
    assert "<i>" not in MarkdownIt().render(card) and MarkdownIt().render(card).count("<h1>") == 1
    shell = subprocess.run(["bash", "-c", f'vllm() {{ printf %s "$2"; }}; {commands["vLLM"]}'], capture_output=True)
    assert shell.stdout.decode() == name
