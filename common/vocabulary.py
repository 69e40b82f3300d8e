"""The best tokens of a very wide row of logits, and its normaliser, from one pass over it."""

import math

import torch
from torch import Tensor

GROUP = 128


def top_tokens(logits: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """For logits [rows, vocabulary]: the k largest in float32, their ids, and each row's log-sum-exp.

    The k largest logits lie in the k groups with the largest maxima, so only those groups are searched.
    """
    width = math.gcd(logits.shape[1], GROUP)
    groups = logits.unflatten(1, (-1, width))  # [rows, groups, width]
    peaks = groups.float().amax(2)
    normaliser = (peaks + (groups.float() - peaks[:, :, None]).exp().sum(2).log()).logsumexp(1)
    best = _largest(peaks, min(k, peaks.shape[1]))
    ids = (best[:, :, None] * width + torch.arange(width, device=logits.device)).flatten(1)
    ids = ids.gather(1, _largest(logits.gather(1, ids), k))
    return logits.gather(1, ids).float(), ids, normaliser


def _largest(values: Tensor, k: int) -> Tensor:
    return values.argmax(1, keepdim=True) if k == 1 else values.topk(k).indices
