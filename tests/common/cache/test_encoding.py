"""Features to a codec's bytes and back."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dflash_pipeline.api import FeatureCache
from dflash_pipeline.common.cache.codecs import CODECS, FeatureShape
from dflash_pipeline.common.cache.encoding import BandEncoding, ExactEncoding
from dflash_pipeline.common.cache.quantising import bytes_to_codes, codes_to_bytes
from dflash_pipeline.extract.fill import calibration
from support.features import awkward_features
from support.properties import quick
from support.results import relative_error

CPU = torch.device("cpu")
SHAPE = FeatureShape(taps=2, hidden=160)
SMALL_SHAPES = st.builds(FeatureShape, taps=st.integers(1, 4), hidden=st.integers(4, 12).map(lambda n: 8 * n))
SEEDS = st.integers(0, 2**32 - 1)


@pytest.fixture(scope="module")
def features():
    return awkward_features(SHAPE.width)


def calibrated(name, features, shape=SHAPE):
    codec = CODECS[name]
    return BandEncoding(codec, shape, calibration.calibrate(features.split(1000), codec, shape, seed=0), CPU)


def test_bf16_is_bit_exact(features):
    encoding = ExactEncoding()
    assert encoding.decode(encoding.encode(features)).equal(features.float())


@pytest.mark.parametrize(("name", "bound"), [("q8", 0.008), ("q4", 0.11), ("q2", 0.38), ("pca", 0.2)])
def test_every_channel_survives_outliers_and_nothing_shrinks(features, name, bound):
    encoding = calibrated(name, features)
    encoded = encoding.encode(features)
    assert encoded.shape == (len(features), CODECS[name].encoded_bytes(SHAPE))
    decoded = encoding.decode(encoded)
    assert decoded.isfinite().all()

    without_sink = features[1:].float()
    mean = without_sink.mean(0)
    found = (decoded[1:] - mean) / encoding.divisor
    expected = (without_sink - mean) / encoding.divisor
    assert relative_error(found, expected) < bound
    assert (found * expected).sum() / expected.square().sum() == pytest.approx(1, abs=0.02)


def test_the_pca_projection_folds_into_a_weight(features):
    encoding = calibrated("pca", features)
    weight = torch.randn(8, SHAPE.width)
    exact = features[1:50].float()
    assert relative_error(exact @ encoding.blind(weight).T, encoding.visible(exact) @ weight.T) < 1e-4
    decoded = encoding.decode(encoding.encode(exact))
    assert relative_error(encoding.visible(decoded), decoded) < 1e-3


@pytest.mark.parametrize(("name", "bound"), [("q8", 0.01), ("q4", 0.11), ("q2", 0.38), ("pca", 0.7)])
def test_a_cache_decodes_to_the_targets_own_scale(caches, name, bound):
    exact = torch.cat([sample.features for sample in FeatureCache.open(caches("bf16"))])
    lossy = torch.cat([sample.features for sample in FeatureCache.open(caches(name))])
    assert 0 < relative_error(lossy, exact) < bound


# White noise is the hardest case. Lloyd-Max loses 0.0064, 0.097, 0.34 and 0.60 of it at 8, 4, 2 and 1 bits, and the
# scale that undoes the shrinking turns an error e into e / √(1 - e²).
@pytest.mark.parametrize(("name", "bound"), [("q8", 0.008), ("q4", 0.11), ("q2", 0.58), ("pca", 0.58)])
@quick
@given(shape=SMALL_SHAPES, magnitude=st.integers(-4, 4), seed=SEEDS)
def test_any_shape_and_magnitude_round_trips_within_the_codecs_error(name, bound, shape, magnitude, seed):
    noise = torch.randn(400, shape.width, generator=torch.Generator().manual_seed(seed))
    features = noise * 10.0**magnitude
    encoding = calibrated(name, features, shape)
    encoded = encoding.encode(features)
    assert encoded.dtype == torch.uint8
    assert encoded.shape == (len(features), CODECS[name].encoded_bytes(shape))
    assert relative_error(encoding.decode(encoded), encoding.visible(features)) < bound


@quick
@given(shape=SMALL_SHAPES, tokens=st.integers(1, 40), seed=SEEDS)
def test_bf16_keeps_any_bits_in_any_shape(shape, tokens, seed):
    size = (tokens, CODECS["bf16"].encoded_bytes(shape))
    data = torch.randint(256, size, dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    features = data.view(torch.bfloat16).nan_to_num()
    assert features.shape == (tokens, shape.width)
    encoding = ExactEncoding()
    assert encoding.decode(encoding.encode(features)).equal(features.float())


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
@quick
@given(tokens=st.integers(1, 5), code_bytes=st.integers(1, 20), seed=SEEDS)
def test_codes_are_packed_with_the_first_in_the_low_bits(bits, tokens, code_bytes, seed):
    codes = np.random.default_rng(seed).integers(2**bits, size=(tokens, code_bytes * 8 // bits), dtype=np.uint8)
    code_bits = np.unpackbits(codes[:, :, None], axis=2, count=bits, bitorder="little")
    expected = np.packbits(code_bits.reshape(tokens, -1), axis=1, bitorder="little")
    data = codes_to_bytes(torch.from_numpy(codes), bits)
    assert np.array_equal(data, expected)
    assert np.array_equal(bytes_to_codes(data, bits), codes)
