"""The target's frozen head: logits, and the way back from their gradient to the hidden states'.

Every loss here has a gradient of one form. A few tokens pull on a slot's softmax p, each with some strength, and every
token is pushed by its probability times the sum of those pulls. The gradient of a logit is its push less its pull.

Only the passes over all logits are compiled. They are the same for every recipe, and quick to warm.
"""

import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_pipeline.common.target.logits import TopTokens, group_statistics, top_tokens
from dflash_pipeline.common.workers import fp8
from dflash_pipeline.common.workers.compiler import Compiler

SPARSE_SHARE = 8  # the sparse gradient is exact for one token in this many
MIN_KEPT_TOKENS = 4096
KEPT_MULTIPLE = 128
PAIRS_AT_ONCE = 1 << 26  # of a slot's pulling tokens, whose number grows with the square of the top-k


class Pulls(NamedTuple):
    """A loss's gradient with respect to the logits, before it is written out."""

    logits: Tensor  # [slots, vocabulary]
    normaliser: Tensor  # [slots]: the log of the softmax's sum
    ids: Tensor  # [slots, pulls]: the tokens that pull, with the label first. One may appear twice.
    strengths: Tensor  # [slots, pulls]


class Head:
    def __init__(self, weight: Tensor, compiler: Compiler, sparse: bool = False, use_fp8: bool = False) -> None:
        self.weight = weight
        self.weight_sum = weight.sum(0, dtype=torch.float32)
        self.kept_tokens = kept_tokens(len(weight)) if sparse else None
        self.offsets: Tensor | None = None  # of each row's logit
        self.fp8_weight = None
        if use_fp8 and fp8.fits(weight):
            # A softmax ignores what all tokens share, so that part need not take up precision.
            mean = (self.weight_sum / len(weight)).to(weight.dtype)
            self.fp8_weight = fp8.cast(weight - mean).plain
        self._statistics = compiler(group_statistics)
        self._rounded_pushes = compiler(_rounded_pushes)
        self._push_on_each_token = compiler(_push_on_each_token)
        self._kept_weight = compiler(_kept_weight)
        self._own_logits = compiler(_own_logits)

    def restricted(self, rows: Tensor, offsets: Tensor) -> "Head":
        """A head of those rows alone, whose gradient is exact. It shares what is compiled."""
        head = copy.copy(self)
        head.weight = self.weight[rows]
        head.kept_tokens = None
        head.offsets = offsets.to(self.weight.dtype)
        if self.fp8_weight is not None:
            head.fp8_weight = self.fp8_weight.rows(rows)
        return head

    def logits(self, hidden: Tensor) -> Tensor:
        if self.fp8_weight is None:
            return F.linear(hidden, self.weight, self.offsets)
        return fp8.product(fp8.cast(hidden).plain, self.fp8_weight, hidden.dtype, self.offsets)

    def probability_of_each_token(self, logits: Tensor, weights: Tensor) -> Tensor:
        """Summed over the slots, with a weight for each."""
        normaliser = self._statistics(logits).normalisers.logsumexp(1)
        return self._push_on_each_token(logits, normaliser, weights)

    def top_tokens(self, logits: Tensor, k: int) -> TopTokens:
        """A token that stands for others counts as many in the normaliser, but competes with its own logit."""
        if self.offsets is None:
            return top_tokens(logits, k, self._statistics)
        best = top_tokens(self._own_logits(logits, self.offsets), k, self._statistics)
        return best._replace(normaliser=self._statistics(logits).normalisers.logsumexp(1))

    def logit_gradient(self, pulls: Pulls) -> Tensor:
        gradient = self._rounded_pushes(pulls.logits, pulls.normaliser, pulls.strengths.sum(1), None)
        return gradient.scatter_(1, pulls.ids, _gradient_at_ids(pulls))

    def hidden_gradient(self, pulls: Pulls) -> Tensor:
        """If sparse, it is exact for the tokens that carry the most gradient in these slots, labels included.

        The rest are most of the vocabulary and hardly any of the probability. They count as their mean in the head.
        """
        if self.kept_tokens is None:
            return self.logit_gradient(pulls) @ self.weight
        total_pulls = pulls.strengths.sum(1)
        kept = self._most_important_tokens(pulls, total_pulls, self.kept_tokens)
        gradient = self._rounded_pushes(pulls.logits, pulls.normaliser, total_pulls, kept)  # [slots, kept]
        _put_pulls_among_kept(gradient, pulls, kept)
        return gradient @ self._kept_weight(self.weight, self.weight_sum, kept)

    def _most_important_tokens(self, pulls: Pulls, total_pulls: Tensor, count: int) -> Tensor:
        """The labels, and then those with the most push and pull over all slots. In the vocabulary's order."""
        importance = self._push_on_each_token(pulls.logits, pulls.normaliser, total_pulls)
        importance.index_add_(0, pulls.ids.flatten(), pulls.strengths.flatten())
        importance.nan_to_num_()  # NaN would outrank the labels. It stays in the gradient, so the step is skipped.
        importance.index_fill_(0, pulls.ids[:, 0], torch.inf)
        return importance.topk(count, sorted=False).indices.sort().values


def _put_pulls_among_kept(gradient: Tensor, pulls: Pulls, kept: Tensor) -> None:
    """`gradient` has the pushes on the kept tokens. Those that pull get their whole gradient instead."""
    place_among_kept = kept.new_full(pulls.logits.shape[1:], -1)
    place_among_kept.scatter_(0, kept, torch.arange(len(kept), device=kept.device))
    places = place_among_kept[pulls.ids]
    values = _gradient_at_ids(pulls)
    # An id that was left out writes the label's value once more, which keeps all shapes fixed.
    is_kept = places >= 0
    gradient.scatter_(1, places.where(is_kept, places[:, :1]), values.where(is_kept, values[:, :1]))


def kept_tokens(vocabulary: int) -> int | None:
    """None if the vocabulary is too small for leaving tokens out to pay."""
    count = max(vocabulary // SPARSE_SHARE // KEPT_MULTIPLE * KEPT_MULTIPLE, MIN_KEPT_TOKENS)
    return count if 2 * count <= vocabulary else None


def _own_logits(logits: Tensor, offsets: Tensor) -> Tensor:
    return logits - offsets


def _pushes(logits: Tensor, normaliser: Tensor, total_pulls: Tensor) -> Tensor:
    return (logits.float() - normaliser[:, None]).exp() * total_pulls[:, None]


def _rounded_pushes(logits: Tensor, normaliser: Tensor, total_pulls: Tensor, kept: Tensor | None) -> Tensor:
    if kept is not None:
        logits = logits[:, kept]
    return _pushes(logits, normaliser, total_pulls).to(logits.dtype)


def _push_on_each_token(logits: Tensor, normaliser: Tensor, total_pulls: Tensor) -> Tensor:
    return _pushes(logits, normaliser, total_pulls).sum(0)


def _kept_weight(weight: Tensor, weight_sum: Tensor, kept: Tensor) -> Tensor:
    """Measured from the mean of the other tokens. A slot's gradient sums to zero, so that accounts for them all."""
    mean_of_others = (weight_sum - weight[kept].sum(0, dtype=torch.float32)) / (len(weight) - len(kept))
    return (weight[kept] - mean_of_others).to(weight.dtype)


def _gradient_at_ids(pulls: Pulls) -> Tensor:
    """There push and pull nearly cancel, so they meet in float32."""
    slots = max(PAIRS_AT_ONCE // pulls.ids.shape[1] ** 2, 1)
    pulled = torch.cat(list(map(_pull_on_each_id, pulls.ids.split(slots), pulls.strengths.split(slots))))
    pushed = _pushes(pulls.logits.gather(1, pulls.ids), pulls.normaliser, pulls.strengths.sum(1))
    return (pushed - pulled).to(pulls.logits.dtype)


def _pull_on_each_id(ids: Tensor, strengths: Tensor) -> Tensor:
    """A token that appears twice gets both pulls in both places."""
    same_token = ids[:, :, None] == ids[:, None, :]
    return (same_token * strengths[:, None, :]).sum(2)
