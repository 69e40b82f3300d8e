"""Muon's Newton-Schulz iteration, which moves all singular values of a matrix close to 1.

A round is x ← P x, where P = a + b G + c G² and G = x xᵀ. The next round's G is P G P, so several rounds can run on
these small squares alone, and x is multiplied once by the product of their Ps. That saves the large products of an
oblong matrix. But rounding gives G negative eigenvalues, which each round multiplies by about a², so G is made anew
from x after at most three rounds.

All those squares are polynomials of one G, so their products are symmetric, and half of each need not be computed.
"""

import torch
from torch import Tensor

from dflash_pipeline.common.workers.devices import is_hopper

COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Muon's own a, b and c
SPANS_OF_A_SQUARE = (1, 1, 1, 1, 1)  # the rounds that run from each new G
SPANS_OF_AN_OBLONG = (3, 2)
LEAST_NORM = 1e-12
LEAST_HALVED_SIDE = 4096  # half of a much smaller square has too few tiles to keep a GPU busy
ALIGNMENT = 8  # of both sides, for the kernel


def normalised(matrix: Tensor) -> Tensor:
    return matrix / matrix.norm().clamp_min(LEAST_NORM)


def orthogonalize(x: Tensor) -> Tensor:
    """`x` must be `normalised`.

    No number here is much above a³, so a GPU can use float16, which errs an eighth as much as bfloat16.
    """
    is_tall = x.shape[0] > x.shape[1]
    for rounds in _spans(*sorted(x.shape)):
        gram = _symmetric(x.T, x) if is_tall else _symmetric(x, x.T)
        factor = _factor(gram, rounds)
        x = x @ factor.T if is_tall else factor @ x
    return x


def flops(rows: int, columns: int) -> int:
    """Of `orthogonalize`, for a matrix of that shape, if every product is computed whole."""
    short, long = sorted((rows, columns))
    return _flops(short, long, _spans(short, long))


def _factor(gram: Tensor, rounds: int) -> Tensor:
    """The product of those rounds' Ps."""
    factor = polynomial = _polynomial(gram)
    for _ in range(rounds - 1):
        gram = _symmetric(_symmetric(polynomial, gram), polynomial)
        polynomial = _polynomial(gram)
        factor = _symmetric(polynomial, factor)
    return factor


def _polynomial(gram: Tensor) -> Tensor:
    a, b, c = COEFFICIENTS
    polynomial = _symmetric(gram, gram, alpha=c, beta=b)
    polynomial.diagonal().add_(a)
    return polynomial


def _symmetric(left: Tensor, right: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """left @ right, or with a `beta`, alpha × left @ right + beta × left.

    Either `right` is the transpose of `left`, or the two are symmetric and commute.
    """
    if _is_worth_halving(left):
        from .symmetric_kernel import symmetric_product  # Triton comes only with a torch for GPUs

        # A symmetric `right` is its own transpose, so it can be taken in whichever layout `left` has.
        same_layout = right if right.stride() == left.stride() else right.T
        return symmetric_product(left, same_layout, alpha, beta)
    if beta:
        return torch.addmm(left, left, right, beta=beta, alpha=alpha)
    return left @ right


def _is_worth_halving(left: Tensor) -> bool:
    fits = left.dtype == torch.float16 and all(side % ALIGNMENT == 0 for side in left.shape)
    return fits and len(left) >= LEAST_HALVED_SIDE and is_hopper(left.device)


def _spans(short: int, long: int) -> tuple[int, ...]:
    return min(SPANS_OF_A_SQUARE, SPANS_OF_AN_OBLONG, key=lambda spans: _flops(short, long, spans))


def _flops(short: int, long: int, spans: tuple[int, ...]) -> int:
    large_products = 2 * len(spans)
    small_products = sum(4 * rounds - 3 for rounds in spans)
    return 2 * short * short * (large_products * long + small_products * short)
