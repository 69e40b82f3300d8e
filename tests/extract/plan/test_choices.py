"""The taps and the mask token."""

import json

import pytest

from dflash_pipeline.api import FeatureCache, UserError
from dflash_pipeline.extract.plan.choices import default_layers
from support.commands import extract_to
from support.targets import make_target, make_tokenizer


@pytest.mark.parametrize(("depth", "layers"), [(36, [1, 9, 17, 25, 33]), (64, [1, 16, 31, 46, 61]), (2, [0])])
def test_default_taps(depth, layers):
    assert default_layers(depth) == layers


@pytest.mark.parametrize("layers", ["1,5", "2,1", "1,1", "-1", "one"])
def test_bad_taps_are_refused(tmp_path, target, data, layers):
    with pytest.raises(UserError, match="layers"):
        extract_to(tmp_path, target, data, layers=layers)


def test_taps_can_come_from_a_drafter(tmp_path, target, data):
    (tmp_path / "config.json").write_text(json.dumps({"dflash_config": {"target_layer_ids": [0, 4]}}))
    assert extract_to(tmp_path / "cache", target, data, layers_from=tmp_path, dry_run=True).layers == [0, 4]


def test_the_mask_token_is_the_first_of_the_embedding_that_has_no_text(cache):
    assert FeatureCache.open(cache).manifest.mask_token == len(make_tokenizer())


def test_if_all_have_text_the_mask_token_is_a_special_one_that_the_template_does_not_use(tmp_path, data):
    tokenizer = make_tokenizer()
    tight_target = make_target(tmp_path / "target", vocab_size=len(tokenizer))
    extract_to(tmp_path / "cache", tight_target, data, limit=5)
    assert tokenizer.decode(FeatureCache.open(tmp_path / "cache").manifest.mask_token) == "</tool_response>"
