import pytest
import torch

from dflash_pipeline.api import FeatureCache
from dflash_pipeline.common.cache.codecs import CODECS, EXACT, FeatureShape
from dflash_pipeline.common.cache.encoding import BandEncoding, ExactEncoding
from dflash_pipeline.common.target.logits import top_tokens
from dflash_pipeline.extract.fill.calibration import calibrate, lloyd_max
from support.results import relative_error

TAPS, HIDDEN, CPU = 2, 160, torch.device("cpu")
SHAPE = FeatureShape(TAPS, HIDDEN)


@pytest.fixture(scope="module")
def features():
    """Correlated channels of very different sizes, one with a huge mean, and an attention sink first."""
    torch.manual_seed(0)
    width = TAPS * HIDDEN
    mixed = (torch.randn(4000, width) / torch.arange(1, width + 1)) @ torch.randn(width, width)
    values = mixed * torch.randn(width).exp()
    values[:, 7] += 300
    values[0, 11] = 25000
    return values.bfloat16()


def codec_for(name, features):
    return BandEncoding(CODECS[name], SHAPE, calibrate(features.split(1000), CODECS[name], SHAPE, 0), CPU)


def test_bf16_is_bit_exact(features):
    codec = ExactEncoding()
    assert codec.decode(codec.encode(features)).equal(features.float())


@pytest.mark.parametrize(("name", "bound"), [("q8", 0.008), ("q4", 0.11), ("q2", 0.38), ("pca", 0.2)])
def test_every_channel_survives_outliers_and_nothing_shrinks(features, name, bound):
    codec, usual = codec_for(name, features), features[1:].float()
    encoded = codec.encode(features)
    assert encoded.shape == (len(features), CODECS[name].encoded_bytes(SHAPE))
    decoded = codec.decode(encoded)
    assert decoded.isfinite().all()
    ours, theirs = ((x - usual.mean(0)) / codec.divisor for x in (decoded[1:], usual))
    assert relative_error(ours, theirs) < bound
    assert (ours * theirs).sum() / theirs.square().sum() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("name", "ratio"), [("q8", 2), ("q4", 4), ("q2", 8), ("pca", 16)])
def test_sizes_at_the_reference_shape(name, ratio):
    scales = 4 * {"q8": 5, "q4": 5, "q2": 15, "pca": 3}[name]
    assert CODECS[name].encoded_bytes(FeatureShape(5, 5120)) == 2 * 5 * 5120 / ratio + scales


def test_sinks_stay_out_of_the_statistics(features):
    torch.testing.assert_close(
        calibrate([features], EXACT, SHAPE, 0).rms,
        features[1:].float().square().mean(0).sqrt(),
        rtol=0.02,
        atol=0,
    )


def test_levels_are_lloyd_max():
    assert lloyd_max(1).tolist() == pytest.approx([-0.7979, 0.7979], abs=1e-4)
    assert lloyd_max(2).tolist() == pytest.approx([-1.5104, -0.4528, 0.4528, 1.5104], abs=1e-3)


def test_the_pca_projection_folds_into_a_weight(features):
    codec, weight, raw = codec_for("pca", features), torch.randn(8, TAPS * HIDDEN), features[1:50].float()
    assert relative_error(raw @ codec.blind(weight).T, codec.visible(raw) @ weight.T) < 1e-4
    decoded = codec.decode(codec.encode(raw))
    assert relative_error(codec.visible(decoded), decoded) < 1e-3


@pytest.mark.parametrize(("name", "bound"), [("q8", 0.01), ("q4", 0.11), ("q2", 0.38), ("pca", 0.7)])
def test_a_cache_decodes_to_the_targets_own_scale(caches, name, bound):
    exact, lossy = (torch.cat([s.features for s in FeatureCache.open(caches(codec))]) for codec in ("bf16", name))
    assert 0 < relative_error(lossy, exact) < bound


@pytest.mark.parametrize(("width", "k"), [(4096, 1), (4096, 16), (512, 32), (1001, 5)])
def test_top_tokens_equal_a_plain_search(width, k):
    logits = 5 * torch.randn(30, width)
    values, ids, normaliser = top_tokens(logits, k)
    assert values.equal(logits.topk(k).values) and ids.equal(logits.topk(k).indices)
    torch.testing.assert_close(normaliser, logits.logsumexp(1))
