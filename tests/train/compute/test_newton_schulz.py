import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from dflash_pipeline.train.compute import newton_schulz
from dflash_pipeline.train.compute.newton_schulz import COEFFICIENTS, flops, normalised, orthogonalize
from support.results import relative_error

SHAPES = [(64, 64), (64, 80), (64, 218), (218, 64)]
RANKS = torch.arange(1.0, 97)
SPECTRA = {
    "flat": torch.ones(96),
    "slowly falling": RANKS**-0.5,
    "falling": 1 / RANKS,
    "steep": RANKS**-2,
    "of rank 1": (RANKS == 1).float(),
    "of rank 8": (RANKS <= 8).float(),
    "with a spike": (RANKS == 1) + 1e-3,
}


def round_by_round(matrix, dtype):
    a, b, c = COEFFICIENTS
    x = (matrix / matrix.norm()).to(dtype)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.float()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_it_gives_what_five_plain_rounds_do(shape):
    torch.manual_seed(0)
    matrix = torch.randn(shape)
    assert relative_error(orthogonalize(normalised(matrix)), round_by_round(matrix, torch.float64)) < 1e-5


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("size", [1e-8, 1e8])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_in_float16_it_errs_less_than_plain_rounds_in_bfloat16(monkeypatch, spectrum, size, is_mirrored):
    """Mirrored, each symmetric product is taken from its upper half, as a GPU's kernel does."""
    whole = newton_schulz._symmetric

    def mirrored(*factors, **weights):
        product = whole(*factors, **weights)
        return product.triu() + product.triu(1).T

    if is_mirrored:
        monkeypatch.setattr(newton_schulz, "_symmetric", mirrored)
    torch.manual_seed(0)
    left = torch.linalg.qr(torch.randn(96, 96)).Q
    right = torch.linalg.qr(torch.randn(326, 96)).Q
    matrix = size * (left * SPECTRA[spectrum]) @ right.T
    exact = round_by_round(matrix, torch.float64)
    ours = orthogonalize(normalised(matrix).half()).float()
    assert relative_error(ours, exact) < relative_error(round_by_round(matrix, torch.bfloat16), exact)
    assert torch.linalg.matrix_norm(ours, 2) < 1.22  # the iteration's own bound is 1.203


def test_zeros_stay_zeros():
    assert not orthogonalize(normalised(torch.zeros(8, 32)).half()).any()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_its_stated_cost_is_what_it_spends_and_no_more_than_plain_rounds(shape):
    with FlopCounterMode(display=False) as ours:
        orthogonalize(torch.ones(shape))
    with FlopCounterMode(display=False) as plain:
        round_by_round(torch.ones(sorted(shape)), torch.float32)
    assert flops(*shape) == ours.get_total_flops() <= plain.get_total_flops()
