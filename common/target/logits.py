"""The best tokens among a very wide set of logits, and their normaliser, from one pass over them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

GROUP_SIZE = 128


class GroupStatistics(NamedTuple):
    peaks: Tensor  # [positions, groups]: each group's largest logit
    normalisers: Tensor  # [positions, groups]: its log-sum-exp


class TopTokens(NamedTuple):
    logits: Tensor  # float32 [positions, k], the largest first
    ids: Tensor  # [positions, k]
    normaliser: Tensor  # [positions]: the log-sum-exp over the whole vocabulary


def group_statistics(logits: Tensor) -> GroupStatistics:
    """Token t is in group t % groups, so that this compiles to one kernel whose neighbouring threads read
    neighbouring logits.
    """
    group_size = math.gcd(logits.shape[1], GROUP_SIZE)
    members = logits.unflatten(1, (group_size, -1)).float()
    peaks = members.amax(1)
    return GroupStatistics(peaks, peaks + (members - peaks[:, None]).exp().sum(1).log())


def top_tokens(logits: Tensor, k: int, statistics: Callable[[Tensor], GroupStatistics] = group_statistics) -> TopTokens:
    """`logits` is [positions, vocabulary], and `statistics` may be a compiled `group_statistics`.

    The k largest logits lie in the k groups with the largest peaks, so only those groups are searched.
    """
    peaks, normalisers = statistics(logits)
    groups = peaks.shape[1]
    best_groups = _largest(peaks, min(k, groups))
    member_offsets = torch.arange(0, logits.shape[1], groups, device=logits.device)
    candidates = (best_groups[:, :, None] + member_offsets).flatten(1)
    ids = candidates.gather(1, _largest(logits.gather(1, candidates), k))
    return TopTokens(logits.gather(1, ids).float(), ids, normalisers.logsumexp(1))


def _largest(values: Tensor, k: int) -> Tensor:
    if k == 1:
        return values.argmax(1, keepdim=True)
    return values.topk(k).indices
