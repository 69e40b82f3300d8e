"""Features to the learned codec's bytes and back."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dflash_pipeline.common.cache import learned
from dflash_pipeline.common.cache.codecs import FeatureShape, learned_codec
from dflash_pipeline.common.cache.learned import LearnedCalibration, LearnedEncoding
from dflash_pipeline.common.cache.quantising import codes_to_planes, planes_to_codes
from dflash_pipeline.extract.fill import learned_calibration
from support.features import awkward_features
from support.properties import quick
from support.results import relative_error

CPU = torch.device("cpu")
SHAPE = FeatureShape(taps=2, hidden=160)
SMALL_SHAPES = st.builds(FeatureShape, taps=st.integers(1, 4), hidden=st.integers(8, 70))
SEEDS = st.integers(0, 2**32 - 1)


def calibrated(features, shape=SHAPE, bits=0.5):
    """As a reader gets it."""
    fc = torch.randn(shape.hidden, shape.width, generator=torch.Generator().manual_seed(0)) / features[1:].std(0)
    calibration = learned_calibration.calibrate_learned([features], fc, shape, bits, seed=0)
    return LearnedEncoding(LearnedCalibration.from_bytes(calibration.to_bytes()), CPU)


# At one bit, Lloyd-Max loses 0.60 of a normal value, and the scale that undoes the shrinking makes that 0.76.
@quick
@given(shape=SMALL_SHAPES, bits=st.floats(0.05, 4), magnitude=st.integers(-4, 4), seed=SEEDS)
def test_any_shape_bits_and_magnitude_round_trip_within_the_codecs_error(shape, bits, magnitude, seed):
    features = torch.randn(600, shape.width, generator=torch.Generator().manual_seed(seed)) * 10.0**magnitude
    encoding = calibrated(features, shape, bits)
    encoded = encoding.encode(features)
    assert encoded.dtype == torch.uint8
    assert encoded.shape == (len(features), learned_codec(bits).encoded_bytes(shape))

    decoded = encoding.decode_coefficients(encoded)
    exact = encoding.coefficients(features)
    bands = zip(encoding.bits, decoded.split(encoding.directions, 1), exact.split(encoding.directions, 1))
    for band_bits, found, expected in bands:
        assert relative_error(found, expected) < 1.7 / 2**band_bits
        assert (found * expected).sum() / expected.square().sum() == pytest.approx(1, abs=0.02)
    assert relative_error(encoding.coefficients(encoding.decode(encoded)), decoded) < 2e-3


@quick
@given(bits=st.integers(1, 6), tokens=st.integers(1, 5), groups=st.integers(1, 9), seed=SEEDS)
def test_codes_are_packed_in_planes_with_the_lowest_bit_first(bits, tokens, groups, seed):
    codes = np.random.default_rng(seed).integers(2**bits, size=(tokens, 8 * groups), dtype=np.uint8)
    planes = np.unpackbits(codes[:, None], axis=1, count=bits, bitorder="little")
    data = codes_to_planes(torch.from_numpy(codes), bits)
    assert np.array_equal(data, np.packbits(planes.reshape(tokens, -1), axis=1, bitorder="little"))
    assert np.array_equal(planes_to_codes(data, bits), codes)


def test_a_sink_a_huge_mean_and_padding_survive_the_float16_of_a_gpu(monkeypatch):
    features = awkward_features(SHAPE.width).float()
    features[0] *= 100
    plain = calibrated(features)
    monkeypatch.setattr(learned, "product_dtype", lambda _: torch.float16)
    half = calibrated(features)
    some = features[:50]
    encoded = half.encode(some)
    for tokens in (slice(0, 1), slice(1, None)):  # the sink would hide the others
        assert relative_error(half.coefficients(some[tokens]), plain.coefficients(some[tokens])) < 5e-3
        assert relative_error(half.decode(encoded[tokens]), plain.decode(encoded[tokens])) < 5e-3
    assert half.decode(torch.zeros_like(encoded)).isfinite().all()


def test_the_projection_folds_into_a_weight():
    features = awkward_features(SHAPE.width).float()
    encoding = calibrated(features)
    exact = features[1:50]
    narrow = torch.randn(8, sum(encoding.directions))
    assert relative_error(exact @ encoding.on_features(narrow).T, encoding.coefficients(exact) @ narrow.T) < 1e-4
    wide = torch.randn(8, SHAPE.width)
    assert relative_error(exact @ encoding.blind(wide).T, encoding.visible(exact) @ wide.T) < 1e-4
