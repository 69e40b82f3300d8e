"""The learned codec's calibration, from the first samples' features and the `fc` of a trained drafter.

With features divided by their channels' size, let C be the mean of x xᵀ. An error e in them costs eᵀ S e, where

    S = fcᵀ fc / tr(fc C fcᵀ) + IGNORED_SHARE · I / tr(C).

The best transform code under that cost takes the eigenvectors of S^½ C S^½, and gives each the bits that reverse
water-filling allots to its eigenvalue.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from dflash_pipeline.common.cache.codecs import GROUP, MOST_LEARNED_BITS, FeatureShape, learned_code_bytes
from dflash_pipeline.common.cache.learned import LearnedBand, LearnedCalibration

from .moments import floored, moments_of
from .quantisers import lloyd_max, random_rotation

IGNORED_SHARE = 0.1  # keeps some of what this drafter ignores, for the better drafters that follow it
WEAKEST_SHARE = 1e-6  # of the largest eigenvalue. Below it, float32 gives noise.
LEAST_DEVIATION = 1e-2


@dataclass(frozen=True)
class _IdentityPlus:
    """The symmetric matrix I + rowsᵀ · diag(gains) · rows. Written out, it would take gigabytes."""

    rows: Tensor  # [rank, width]
    gains: Tensor  # [rank]

    def multiply_(self, matrix: Tensor) -> Tensor:
        """From the left, in place."""
        return matrix.addmm_(self.rows.T, self.gains[:, None] * (self.rows @ matrix))


def calibrate_learned(
    batches: Iterable[Tensor], fc: Tensor, shape: FeatureShape, bits: float, seed: int
) -> LearnedCalibration:
    """Each batch is features, [tokens, width]. `fc` is [out, width], as it is served."""
    moments = moments_of(batches, shape, groups=1)
    assert moments.products is not None
    rms = floored(moments.mean_square.sqrt(), shape)
    products = moments.products[0].div_(rms).div_(rms[:, None])
    root, inverse_root = _roots_of_the_cost(fc.to(rms) * rms, products)

    root.multiply_(root.multiply_(products).T)
    eigenvalues, eigenvectors = torch.linalg.eigh(products)
    powers = eigenvalues.flip(0).clamp_min(WEAKEST_SHARE * eigenvalues[-1])
    bits_of_groups = allot_bits(powers, learned_code_bytes(shape, bits))
    count = GROUP * len(bits_of_groups)
    kept = eigenvectors[:, -count:].flip(1)
    sizes = powers[:count].sqrt()

    analysis = root.multiply_(kept / sizes).half()
    mean = (moments.mean.float() / rms) @ analysis.float()
    generator = torch.Generator().manual_seed(seed)
    bands = []
    for band_bits in sorted(set(bits_of_groups), reverse=True):
        rotation = random_rotation(GROUP * bits_of_groups.count(band_bits), generator, rms.device)
        bands.append(LearnedBand(rotation.half(), lloyd_max(band_bits)))
    return LearnedCalibration(
        rms=rms,
        analysis=analysis,
        synthesis=inverse_root.multiply_(kept * sizes).half(),
        mean=mean,
        deviation=(1 - mean.square()).clamp_min(LEAST_DEVIATION**2).sqrt(),
        strength=sizes / sizes.square().mean().sqrt(),
        bands=bands,
    )


def allot_bits(powers: Tensor, code_bytes: int) -> list[int]:
    """The bits of each group of directions that gets any. `powers` are the directions' mean squares, largest first.

    Each further bit quarters a group's error and takes a byte, so the bytes go wherever the error is largest.
    """
    groups = len(powers) // GROUP
    group_powers = powers[: groups * GROUP].view(groups, GROUP).mean(1).cpu()
    errors = group_powers[:, None] / 4 ** torch.arange(MOST_LEARNED_BITS)  # before a group's first bit, its second...
    granted = errors.flatten().argsort(descending=True, stable=True)[:code_bytes]
    return torch.bincount(granted // MOST_LEARNED_BITS).tolist()


def _roots_of_the_cost(fc: Tensor, products: Tensor) -> tuple[_IdentityPlus, _IdentityPlus]:
    """S^½ and its inverse, for S scaled to I + fcᵀ fc. They need only the eigenvectors of the small matrix fc fcᵀ."""
    fc = fc / fc.abs().max()
    read_power = ((fc @ products) * fc).sum()
    fc = fc * (products.trace() / IGNORED_SHARE / read_power).sqrt()
    squares, rotation = torch.linalg.eigh((fc @ fc.T).double())
    rows = rotation.T.float() @ fc  # orthogonal to each other, with squared lengths `squares`
    stretch = (1 + squares.clamp_min(0)).sqrt().float()  # what the root does along each row
    gains = 1 / (stretch + 1)  # that is (stretch - 1) / squares, without dividing by zero
    return _IdentityPlus(rows, gains), _IdentityPlus(rows, -gains / stretch)
