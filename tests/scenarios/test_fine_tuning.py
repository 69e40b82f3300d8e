"""`dflash train --init`, from our own drafters and from other people's."""

import tomllib

import pytest
import safetensors.torch
import transformers
from dflash import model as reference

from dflash_pipeline.api import EvalSettings, UserError, evaluate
from support.chats import read_rows
from support.commands import dflash, extract_to, train_command, train_to
from support.runs import score_validations
from support.targets import HIDDEN, VOCABULARY, make_target
from support.trainers import first_pack, fresh_trainer


def weights(drafter):
    return safetensors.torch.load_file(drafter / "model.safetensors")


@pytest.mark.parametrize("kind", ["DFlashDraftModel", "DFlash2DraftModel"])
def test_zero_steps_export_the_tensors_of_a_drafter_that_the_reference_saved(tmp_path, cache, target, data, kind):
    shape = {"hidden_size": HIDDEN, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    own = {"target_layer_ids": [1, 2, 3], "mask_token_id": 500, "block_size": 4}
    if "2" in kind:
        own |= {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 4}
    sliding = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 8}
    config = transformers.Qwen3Config(
        vocab_size=VOCABULARY,
        num_hidden_layers=2,
        head_dim=32,
        num_target_layers=6,
        dflash_config=own,
        **shape,
        **sliding,
    )
    theirs = getattr(reference, kind)(config).bfloat16()
    for weight in theirs.parameters():
        weight.data.normal_(std=0.1)
    theirs.save_pretrained(tmp_path / "released")
    train_to(tmp_path / "run", cache, init=tmp_path / "released", steps=0)
    ours = weights(tmp_path / "run/drafter")
    expected = {name.replace("codebook.weight", "codebook"): t for name, t in theirs.state_dict().items()}
    assert ours.keys() == expected.keys() and all(ours[name].equal(expected[name]) for name in ours)
    settings = EvalSettings(
        drafter=tmp_path / "released", target=target, data=data, limit=1, max_new_tokens=8, devices="cpu"
    )
    assert evaluate(settings).lossless


@pytest.mark.parametrize("layout", [{}, {"sliding_window": 6}], ids=str)
def test_the_upgrade_to_dflash2_starts_as_the_same_drafter(tmp_path, cache, layout):
    train_to(tmp_path / "first", cache, steps=5, **layout)
    plain = fresh_trainer(cache, init=tmp_path / "first")
    upgraded = fresh_trainer(cache, init=tmp_path / "first", arch="dflash2")
    pack = first_pack(plain)
    assert upgraded.pack_pass.hidden(pack).equal(plain.pack_pass.hidden(pack))
    train_to(tmp_path / "second", cache, init=tmp_path / "first", arch="dflash2", steps=3, pick="last")
    assert weights(tmp_path / "second/drafter")["candidate_selector.successor_codebook"].any()


def test_fine_tuning_is_gentler_and_never_exports_something_worse_unasked(tmp_path, cache, run, monkeypatch):
    for scores, verdict, step in (([2, 1.5, 1.9], "did not help", 0), ([2, 1.5, 2.1], "helped", 5)):
        score_validations(monkeypatch, scores)
        out = tmp_path / verdict
        printed = dflash(*train_command(out, cache, init=run, steps=5)).stdout
        assert f"Fine-tuning {verdict}" in printed and f"drafter of step {step} " in printed
        assert weights(out / "drafter")["fc.weight"].equal(weights(run / "drafter")["fc.weight"]) == (step == 0)
    tuned, fresh = (tomllib.loads((folder / "config.toml").read_text())["train"]["lr"] for folder in (out, run))
    assert tuned < fresh / 5 and read_rows(out / "metrics.jsonl")[0]["step"] == 0


def test_mismatches_are_refused(tmp_path, cache, run, target, data):
    extract_to(tmp_path / "taps", target, data, layers="0,1,2", limit=9)
    extract_to(tmp_path / "tuned", make_target(tmp_path / "a", seed=1), data, limit=9)
    deeper = make_target(tmp_path / "b", num_hidden_layers=7)
    extract_to(tmp_path / "deeper", deeper, data, limit=9, layers_from=run / "drafter")
    extract_to(tmp_path / "unvalidated", target, data, limit=9, val_fraction=0)
    cases = {
        "hold out no samples": (tmp_path / "unvalidated", {}),
        "--layers-from": (tmp_path / "taps", {}),
        "--retarget": (tmp_path / "tuned", {}),
        "num_hidden_layers 6, not 7": (tmp_path / "deeper", {}),
        "--draft-layers cannot change": (cache, {"draft_layers": 3}),
        "cannot become dspark": (cache, {"arch": "dspark"}),
    }
    for message, (source, options) in cases.items():
        with pytest.raises(UserError, match=message):
            train_to(tmp_path / "run", source, init=run, steps=1, **options)
    assert train_to(tmp_path / "run", tmp_path / "tuned", init=run, steps=1, retarget=True).exported
