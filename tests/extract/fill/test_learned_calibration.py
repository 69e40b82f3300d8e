"""The learned codec's calibration, against the formulas written out with dense matrices in float64."""

import pytest
import torch

from dflash_pipeline.common.cache.codecs import CODECS, FeatureShape
from dflash_pipeline.common.cache.encoding import BandEncoding
from dflash_pipeline.common.cache.learned import LearnedEncoding
from dflash_pipeline.extract.fill.calibration import calibrate
from dflash_pipeline.extract.fill.learned_calibration import allot_bits, calibrate_learned
from support.results import relative_error

CPU = torch.device("cpu")
SHAPE = FeatureShape(taps=5, hidden=64)


@pytest.fixture(scope="module")
def features():
    """Correlated, off centre, and of different sizes. The first token is an attention sink."""
    torch.manual_seed(0)
    strengths = torch.arange(1, SHAPE.width + 1) ** -0.5
    mixed = (torch.randn(4000, SHAPE.width) * strengths) @ torch.linalg.qr(torch.randn(SHAPE.width, SHAPE.width)).Q
    features = (mixed + 0.05) * torch.rand(SHAPE.width).mul(3).exp()
    features[0, 11] = 25000
    return features


@pytest.fixture(scope="module")
def fc(features):
    return torch.randn(SHAPE.hidden, SHAPE.width, generator=torch.Generator().manual_seed(1)) / features[1:].std(0)


def calibrated(features, fc, bits=0.5):
    return calibrate_learned(features.split(1000), fc, SHAPE, bits, seed=0)


def dense_twin(features, fc):
    """The eigenvalues, largest first, and each token's coefficients."""
    rms = features.double().square().mean(0).sqrt()
    x = features / rms
    fc = fc * rms
    products = x.T @ x / len(x)
    cost = fc.T @ fc / (fc.T @ fc @ products).trace() + 0.1 * torch.eye(SHAPE.width) / products.trace()
    values, vectors = torch.linalg.eigh(cost)
    root = vectors @ values.sqrt().diag() @ vectors.T
    values, vectors = torch.linalg.eigh(root @ products @ root)
    return values.flip(0), x @ root @ vectors.flip(1)


def test_the_coefficients_are_those_of_the_formulas_and_the_sink_is_left_out(features, fc):
    encoding = LearnedEncoding(calibrated(features, fc), CPU)
    found = encoding.coefficients(features[1:]).double()
    count = found.shape[1]
    eigenvalues, expected = dense_twin(features[1:], fc)
    assert relative_error(encoding.strength.square(), eigenvalues[:count] / eigenvalues[:count].mean()) < 1e-3
    expected = expected[:, :count] / eigenvalues[:count].sqrt()
    signs = (found * expected).sum(0).sign()
    assert relative_error(found * signs, expected) < 2e-3


def test_features_are_rebuilt_with_the_least_squared_error(features, fc):
    encoding = LearnedEncoding(calibrated(features, fc), CPU)
    exact = features[1:]
    coefficients = encoding.coefficients(exact).double()
    best = coefficients @ torch.linalg.lstsq(coefficients, exact.double()).solution
    assert relative_error(encoding.visible(exact), best) < 2e-3


@pytest.mark.parametrize("code_bytes", [1, 20, 100, 160])
def test_bits_follow_reverse_water_filling(code_bytes):
    powers = torch.arange(1, 321) ** -2.0
    bits = torch.zeros(40)
    allotted = allot_bits(powers, code_bytes)
    bits[: len(allotted)] = torch.tensor(allotted)
    assert bits.sum() == code_bytes
    errors = powers.view(40, 8).mean(1) / 4**bits
    assert errors[bits < 6].max() <= 4 * errors[bits > 0].min()  # so no bit would do more good elsewhere


def test_it_keeps_more_of_what_the_drafter_reads_than_pca_does_in_twice_the_room(features, fc):
    learned = LearnedEncoding(calibrated(features, fc), CPU)
    pca = BandEncoding(CODECS["pca"], SHAPE, calibrate([features], CODECS["pca"], SHAPE, seed=0), CPU)

    def error(encoding):
        return relative_error(encoding.decode(encoding.encode(features[1:])) @ fc.T, features[1:] @ fc.T)

    assert error(learned) < error(pca)


def test_the_size_and_rank_of_fc_do_not_matter(features, fc):
    expected = calibrated(features, fc).strength
    for same in (fc * 1e-12, fc * 1e12, torch.cat([fc, fc, 0 * fc])):
        assert relative_error(calibrated(features, same).strength, expected) < 1e-3
