"""The target's frozen head: logits, and the way back from their gradient to the hidden states'.

Every loss here has a gradient of one form. Some tokens `ids` pull on a row's softmax p with strengths `pulls`, and
the logits' gradient is sum(pulls) · p less each token's pull.

Only the passes over all logits are compiled. They are the same for every recipe, and quick to warm.
"""

import torch
from torch import Tensor

from dflash_pipeline.common.target.logits import group_statistics, top_tokens
from dflash_pipeline.common.workers import fp8
from dflash_pipeline.common.workers.compiler import Compiler

SPARSE_SHARE, MIN_COLUMNS = 8, 4096


class Head:
    def __init__(self, weight: Tensor, compiler: Compiler, sparse: bool = False, use_fp8: bool = False) -> None:
        self.weight, self.total = weight, weight.sum(0, dtype=torch.float32)
        columns = max(len(weight) // SPARSE_SHARE // 128 * 128, MIN_COLUMNS)
        self.columns = columns if sparse and 2 * columns <= len(weight) else None
        self.small = None
        if use_fp8 and not any(size % fp8.ALIGNMENT for size in weight.shape):
            # A softmax ignores what all rows share, so that part need not take up precision.
            self.small = fp8.cast(weight - (self.total / len(weight)).to(weight.dtype)).plain
        self.statistics, self.pushes = compiler(group_statistics), compiler(_rounded_pushes)
        self.column_mass, self.kept_rows = compiler(_column_mass), compiler(_kept_rows)

    def logits(self, hidden: Tensor) -> Tensor:
        if self.small is None:
            return hidden @ self.weight.T
        return fp8.product(fp8.cast(hidden).plain, self.small, hidden.dtype)

    def top_tokens(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
        return top_tokens(logits, k, self.statistics)

    def logit_gradient(self, logits: Tensor, normaliser: Tensor, ids: Tensor, pulls: Tensor) -> Tensor:
        gradient = self.pushes(logits, normaliser, pulls.sum(1), None)
        return gradient.scatter_(1, ids, _at_ids(logits, normaliser, ids, pulls))

    def hidden_gradient(self, logits: Tensor, normaliser: Tensor, ids: Tensor, pulls: Tensor) -> Tensor:
        """Exact for the tokens that carry the most gradient in these rows, labels (ids[:, 0]) included. The rest,
        which are most of the vocabulary and hardly any of the probability, count as their mean row of the head.
        """
        if self.columns is None:
            return self.logit_gradient(logits, normaliser, ids, pulls) @ self.weight
        strengths = pulls.sum(1)
        mass = self.column_mass(logits, normaliser, strengths).index_add_(0, ids.flatten(), pulls.flatten())
        columns = mass.index_fill_(0, ids[:, 0], torch.inf).topk(self.columns, sorted=False).indices.sort().values
        numbers = torch.arange(self.columns, device=ids.device)
        places = torch.full_like(mass, -1, dtype=torch.long).scatter_(0, columns, numbers)[ids]
        # An id that was left out writes the label's value once more, which keeps all shapes fixed.
        values = _at_ids(logits, normaliser, ids, pulls)
        places, values = places.where(places >= 0, places[:, :1]), values.where(places >= 0, values[:, :1])
        gradient = self.pushes(logits, normaliser, strengths, columns).scatter_(1, places, values)
        return gradient @ self.kept_rows(self.weight, self.total, columns)


def _pushes(logits: Tensor, normaliser: Tensor, strengths: Tensor) -> Tensor:
    return (logits.float() - normaliser[:, None]).exp() * strengths[:, None]


def _rounded_pushes(logits: Tensor, normaliser: Tensor, strengths: Tensor, columns: Tensor | None) -> Tensor:
    return _pushes(logits if columns is None else logits[:, columns], normaliser, strengths).to(logits.dtype)


def _column_mass(logits: Tensor, normaliser: Tensor, strengths: Tensor) -> Tensor:
    return _pushes(logits, normaliser, strengths).sum(0)


def _kept_rows(weight: Tensor, total: Tensor, columns: Tensor) -> Tensor:
    """Measured from the mean of the other rows. A row of the gradient sums to zero, so that accounts for them all."""
    others = (total - weight[columns].sum(0, dtype=torch.float32)) / (len(weight) - len(columns))
    return (weight[columns] - others).to(weight.dtype)


def _at_ids(logits: Tensor, normaliser: Tensor, ids: Tensor, pulls: Tensor) -> Tensor:
    """The gradient at `ids`, where push and pull nearly cancel and so meet in float32. An id may appear twice."""
    merged = ((ids[:, :, None] == ids[:, None, :]) * pulls[:, None, :]).sum(2)
    return (_pushes(logits.gather(1, ids), normaliser, pulls.sum(1)) - merged).to(logits.dtype)
