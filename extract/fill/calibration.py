"""A codec's statistics, from the features of the first samples."""

from collections.abc import Iterable

import torch
from torch import Tensor

from dflash_pipeline.common.cache.encoding import bands

SINK_RATIO = 5  # an attention sink's tap is this many times the median's size, and often hundreds
LLOYD_ROUNDS = 500
MIN_TOKENS_PER_FEATURE, TOKENS_PER_FEATURE = 2, 32  # for pca
MIN_TOKENS, MAX_TOKENS = 4096, 65536


def pca_shortfall(tokens: int, width: int) -> str | None:
    if tokens >= MIN_TOKENS_PER_FEATURE * width:
        return None
    return (
        f"There are too few tokens to calibrate pca: {width:,} features need {MIN_TOKENS_PER_FEATURE * width:,}, and "
        f"the data has {tokens:,}. Add data, reuse a calibration with --like, or choose --codec q2."
    )


def calibration_tokens(codec: str, width: int, available: int) -> int:
    if codec == "pca":
        return max(TOKENS_PER_FEATURE * width, MAX_TOKENS)
    return MAX_TOKENS if codec == "q2" else min(max(available // 16, MIN_TOKENS), MAX_TOKENS)


def calibrate(batches: Iterable[Tensor], codec: str, taps: int, seed: int) -> dict[str, Tensor]:
    """The tensors that `Codec` takes, from batches of features [tokens, taps × hidden]."""
    mean, square, moments = _moments(batches, taps, groups={"pca": 1, "q2": taps}.get(codec, 0))
    rms = _floored(square.sqrt(), taps)
    if codec == "bf16":
        return {"rms": rms.cpu()}
    generator, parts = torch.Generator().manual_seed(seed), bands(codec, taps, len(rms) // taps)
    bases = [_rotation(band.width, generator, rms.device) for band in parts]
    divisor = rms if codec == "pca" else _floored((square - mean.square()).clamp_min(0).sqrt(), taps)
    offset = mean.float() / divisor
    if moments is not None:
        components, widths = list[Tensor](), [band.width for band in parts[: len(parts) // len(moments)]]
        for matrix, scale, centre in zip(moments, divisor.chunk(len(moments)), offset.chunk(len(moments))):
            matrix.div_(scale).div_(scale[:, None])
            if codec == "q2":  # pca's stay uncentred, so that dropping some is a linear map, which folds into fc
                matrix.addr_(centre, centre, alpha=-1)
            components += torch.linalg.eigh(matrix).eigenvectors[:, -sum(widths) :].flip(1).split(widths, 1)
        bases = [group @ rotation for group, rotation in zip(components, bases)]
    if codec == "pca":
        offset = torch.stack([basis @ (offset @ basis) for basis in bases]).sum(0)
    tensors = {"rms": rms.clone(), "divisor": divisor, "offset": offset}
    for number, (band, basis) in enumerate(zip(parts, bases)):
        tensors |= {f"basis.{number}": basis.half(), f"levels.{number}": lloyd_max(band.bits)}
    return {name: tensor.contiguous().cpu() for name, tensor in tensors.items()}


def lloyd_max(bits: int) -> Tensor:
    """The levels that quantise a standard normal value with the least squared error."""
    normal, count = torch.distributions.Normal(0.0, 1.0), 2**bits
    levels = 3**0.5 * normal.icdf((torch.arange(count, dtype=torch.float64) + 0.5) / count)  # optimal for many levels
    far = levels.new_tensor([40.0])
    for _ in range(LLOYD_ROUNDS):
        edges = torch.cat([-far, (levels[1:] + levels[:-1]) / 2, far])
        levels = -normal.log_prob(edges).exp().diff() / normal.cdf(edges).diff()
    return levels.float()


def _moments(batches: Iterable[Tensor], taps: int, groups: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """The mean, the mean square and each of `groups` of channels' second moments, leaving out attention sinks."""
    count, sums, moments = 0, [], None
    for batch in batches:
        sizes = batch.unflatten(1, (taps, -1)).norm(dim=2, dtype=torch.float32)
        usual = (sizes <= SINK_RATIO * sizes.median(0).values).all(1)
        kept = batch[usual].float()
        count += len(kept)
        sums.append(torch.stack([kept.sum(0), kept.square().sum(0)]).double())
        if groups:
            parts = kept.unflatten(1, (groups, -1)).transpose(0, 1)  # [groups, tokens, channels]
            moments = parts.mT @ parts if moments is None else moments.baddbmm_(parts.mT, parts)
    mean, square = torch.stack(sums).sum(0) / count
    return mean, square, None if moments is None else moments.div_(count)


def _floored(sizes: Tensor, taps: int) -> Tensor:
    """Keeps a channel that hardly moved in calibration from being blown up when it does."""
    by_tap = sizes.float().view(taps, -1)
    return by_tap.maximum(by_tap.median(1, keepdim=True).values / 100).clamp_min(1e-8).flatten()


def _rotation(size: int, generator: torch.Generator, device: torch.device) -> Tensor:
    return torch.linalg.qr(torch.randn(size, size, generator=generator).to(device)).Q
