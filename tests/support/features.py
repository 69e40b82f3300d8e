"""Features to calibrate and encode, and the check of a cache's features against the target's."""

import torch

from dflash_pipeline.api import FeatureCache

from .targets import load_target, solo_features

BF16_ROUNDING = 2**-8


def awkward_features(width):
    """Correlated channels of very different sizes, one with a huge mean, and an attention sink as the first token."""
    torch.manual_seed(0)
    mixed = (torch.randn(4000, width) / torch.arange(1, width + 1)) @ torch.randn(width, width)
    features = mixed * torch.randn(width).exp()
    features[:, 7] += 300
    features[0, 11] = 25000
    return features.bfloat16()


def assert_equals_solo_passes(folder, target, samples=60):
    cache = FeatureCache.open(folder)
    model = load_target(target)
    assert len(cache) == samples
    for sample in cache:
        expected, _ = solo_features(model, sample.input_ids, cache.manifest.layers)
        torch.testing.assert_close(sample.features, expected, rtol=BF16_ROUNDING, atol=1e-3)


def assert_same_samples(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.input_ids.equal(theirs.input_ids)
        assert ours.loss_mask.equal(theirs.loss_mask)
        assert ours.features.equal(theirs.features)
