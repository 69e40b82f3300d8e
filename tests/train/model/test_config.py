import json
from typing import get_args

import pytest

from dflash_pipeline.api import TrainSettings
from dflash_pipeline.train.model.architectures import CONFIGS, config_from_json
from dflash_pipeline.train.model.config import DrafterConfig

QWEN36_27B = {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 248320,
    "num_hidden_layers": 64,
    "partial_rotary_factor": 0.25,
    "rope_parameters": {
        "rope_theta": 10000000,
        "rope_type": "default",
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    },
}
CHOICES = {"taps": (1, 16, 31, 46, 61), "mask_token": 248070, "block_size": 16, "sliding": (False,) * 5}


def test_the_config_for_qwen36_27b():
    written = DrafterConfig.for_target(QWEN36_27B, **CHOICES).to_json()
    assert (written["num_attention_heads"], written["num_key_value_heads"], written["head_dim"]) == (32, 8, 128)
    assert written["rope_parameters"] == {"rope_type": "default", "rope_theta": 1e7}
    assert written["rope_theta"] == 1e7 and written["model_type"] == "qwen3" and "partial" not in json.dumps(written)
    assert written["dflash_config"] == {
        "block_size": 16,
        "mask_token_id": 248070,
        "target_layer_ids": [1, 16, 31, 46, 61],
    }


@pytest.mark.parametrize("arch", CONFIGS)
def test_a_config_reads_back_as_it_was_written(arch):
    config = CONFIGS[arch].for_target(QWEN36_27B, **CHOICES)
    assert config_from_json(json.loads(json.dumps(config.to_json()))) == config


def test_the_option_offers_every_architecture():
    choices, _ = get_args(TrainSettings.__annotations__["arch"])
    assert set(get_args(choices)) == set(CONFIGS)
