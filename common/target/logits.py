"""The best tokens of a very wide row of logits, and its normaliser, from one pass over it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

GROUP = 128


def group_statistics(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's maximum and log-sum-exp, [rows, groups]. Token t is in group t % groups, so that it compiles to
    one kernel whose neighbouring threads read neighbouring logits.
    """
    members = logits.unflatten(1, (math.gcd(logits.shape[1], GROUP), -1)).float()
    peaks = members.amax(1)
    return peaks, peaks + (members - peaks[:, None]).exp().sum(1).log()


def top_tokens(logits: Tensor, k: int, statistics: Callable = group_statistics) -> tuple[Tensor, Tensor, Tensor]:
    """For logits [rows, vocabulary]: the k largest in float32, their ids, and each row's log-sum-exp.

    The k largest logits lie in the k groups with the largest maxima, so only those groups are searched.
    """
    peaks, normalisers = statistics(logits)
    best = _largest(peaks, min(k, groups := peaks.shape[1]))
    ids = (best[:, :, None] + torch.arange(0, logits.shape[1], groups, device=logits.device)).flatten(1)
    ids = ids.gather(1, _largest(logits.gather(1, ids), k))
    return logits.gather(1, ids).float(), ids, normalisers.logsumexp(1)


def _largest(values: Tensor, k: int) -> Tensor:
    return values.argmax(1, keepdim=True) if k == 1 else values.topk(k).indices
