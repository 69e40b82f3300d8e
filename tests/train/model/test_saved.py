import json
import shutil

import pytest

from dflash_pipeline.api import UserError
from dflash_pipeline.train.model.saved import SavedDrafter
from support.commands import train_to
from support.results import flip_bit


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 1, "layer_types": None}, "no such tensor"),
        ({"draft_vocab_size": 100}, "draft_vocab_size"),
    ],
)
def test_a_drafter_that_would_load_wrongly_is_refused(tmp_path, run, change, message):
    config = shutil.copytree(run / "drafter", tmp_path / "drafter") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=message):
        SavedDrafter.open(config.parent)


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_size": "64"},
        {"hidden_size": -1},
        {"hidden_size": 10**30},
        {"num_hidden_layers": 10**12, "layer_types": None},
        {"num_key_value_heads": 0},
        {"rope_theta": None, "rope_parameters": 3},
        {"dflash_config": []},
        {"dflash_config": {"target_layer_ids": [1.5], "mask_token_id": 0}},
        {"dflash_config": {"target_layer_ids": [1, 2, 99], "mask_token_id": 0}},
        {"selector_rank": 8, "conv_group_size": "x"},
    ],
    ids=str,
)
def test_a_config_with_impossible_values_is_named(tmp_path, run, change):
    config = shutil.copytree(run / "drafter", tmp_path / "drafter") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match="its config is malformed"):
        SavedDrafter.open(config.parent)


@pytest.mark.parametrize("text", ["", '{"hidden_size": 6', "[]", "null", "{}", "[" * 100_000], ids=len)
def test_a_config_that_is_no_drafters_is_named(tmp_path, run, text):
    (shutil.copytree(run / "drafter", tmp_path / "drafter") / "config.json").write_text(text)
    with pytest.raises(UserError, match="Cannot use the drafter"):
        SavedDrafter.open(tmp_path / "drafter")


def test_weights_that_changed_since_their_export_are_pointed_out(tmp_path, cache, run, capsys):
    flip_bit(shutil.copytree(run / "drafter", tmp_path / "drafter") / "model.safetensors", at=-2)
    train_to(tmp_path / "run", cache, init=tmp_path / "drafter", steps=0)
    assert "model.safetensors has changed since its export" in capsys.readouterr().err
