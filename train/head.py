"""The target's frozen head: logits, and the way back from their gradient to the hidden states'.

Every loss here has a gradient of one form. Some tokens `ids` pull on a row's softmax p with strengths `pulls`, and
the logits' gradient is sum(pulls) · p less each token's pull.
"""

import torch
from torch import Tensor

from . import fp8

SPARSE_SHARE, MIN_COLUMNS = 8, 4096


class Head:
    def __init__(self, weight: Tensor, sparse: bool, use_fp8: bool = False) -> None:
        self.weight, self.total = weight, weight.sum(0, dtype=torch.float32)
        columns = max(len(weight) // SPARSE_SHARE // 128 * 128, MIN_COLUMNS)
        self.columns = columns if sparse and 2 * columns <= len(weight) else None
        self.small = None
        if use_fp8 and not any(size % fp8.ALIGNMENT for size in weight.shape):
            # A softmax ignores what all rows share, so that part need not take up precision.
            self.small = fp8.quantize(weight - (self.total / len(weight)).to(weight.dtype))

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden @ self.weight.T if self.small is None else fp8.product(hidden, *self.small)

    def logit_gradient(self, logits: Tensor, normaliser: Tensor, ids: Tensor, pulls: Tensor) -> Tensor:
        gradient = _pushes(logits, normaliser, pulls).to(logits.dtype)
        return gradient.scatter_(1, ids, _at_ids(logits, normaliser, ids, pulls))

    def hidden_gradient(self, logits: Tensor, normaliser: Tensor, ids: Tensor, pulls: Tensor) -> Tensor:
        """Exact for the tokens that carry the most gradient in these rows, labels (ids[:, 0]) included. The rest,
        which are most of the vocabulary and hardly any of the probability, count as their mean row of the head.
        """
        if self.columns is None:
            return self.logit_gradient(logits, normaliser, ids, pulls) @ self.weight
        mass = _pushes(logits, normaliser, pulls).sum(0).index_add(0, ids.flatten(), pulls.flatten())
        kept = mass.index_fill(0, ids[:, 0], torch.inf).topk(self.columns - 1, sorted=False).indices.sort().values
        rest = (self.total - self.weight[kept].sum(0, dtype=torch.float32)) / (len(self.weight) - len(kept))
        # A row of the gradient sums to zero, so measuring from `rest` accounts for every token left out.
        # One spare column, whose row of the head is zero, takes their pulls.
        columns, numbers = torch.cat([kept, kept[:1]]), torch.arange(self.columns, device=kept.device)
        rows = ((self.weight[columns] - rest) * (numbers < len(kept))[:, None]).to(logits.dtype)
        places = torch.full_like(mass, len(kept), dtype=torch.long).scatter(0, kept, numbers[:-1])
        gradient = _pushes(logits[:, columns], normaliser, pulls).to(logits.dtype)
        return gradient.scatter_(1, places[ids], _at_ids(logits, normaliser, ids, pulls)) @ rows


def _pushes(logits: Tensor, normaliser: Tensor, pulls: Tensor) -> Tensor:
    return (logits.float() - normaliser[:, None]).exp() * pulls.sum(1, keepdim=True)


def _at_ids(logits: Tensor, normaliser: Tensor, ids: Tensor, pulls: Tensor) -> Tensor:
    """The gradient at `ids`, where push and pull nearly cancel and so meet in float32. An id may appear twice."""
    merged = ((ids[:, :, None] == ids[:, None, :]) * pulls[:, None, :]).sum(2)
    return (_pushes(logits.gather(1, ids), normaliser, pulls) - merged).to(logits.dtype)
