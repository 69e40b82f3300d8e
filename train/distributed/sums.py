"""A replica's gradients: summed over its packs, and then over the ranks, each on its owner."""

from collections import deque
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dflash_pipeline.common.workers.ranks import Worker

# A sum of n packs in bfloat16 errs by about 0.12% × √n, and a gradient that has passed through float8 by about 10%.
MOST_NARROW_PACKS = 32


class GradientSums:
    """Sums over packs are in float32, and travel in the weights' dtype.

    Those named as `narrow` are in the weights' dtype throughout. Adding a pack then moves 6 bytes a weight and not 10.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], owners: Mapping[str, int], worker: Worker, narrow: Collection[str]
    ) -> None:
        self.weights = weights
        self.owners = owners
        self.worker = worker
        self.narrow = narrow
        self._sums: dict[str, Tensor] = {}
        self._sends_now = False
        self._final: set[str] = set()  # those to which the step's last pack has added
        self._unsent: deque[str] = deque()
        self._transfers: list[Any] = []
        for name, weight in weights.items():
            weight.register_post_accumulate_grad_hook(partial(self._take, name))

    def before_pack(self, first: bool, last: bool) -> None:
        self._sends_now = last and self.worker.world > 1
        if not first:
            return
        self._sums.clear()
        self._final.clear()
        if self.worker.world > 1:
            # All ranks send in this order, whatever their packs used. It is nearly that of the backward pass.
            self._unsent = deque(reversed(list(self.weights)))

    def _take(self, name: str, weight: Any) -> None:
        gradient = weight.grad
        weight.grad = None
        if self._sends_now:
            self._add_the_last(name, gradient)
        elif name in self._sums:
            self._sums[name].add_(gradient)
        else:
            self._sums[name] = gradient if name in self.narrow else gradient.float()

    def _add_the_last(self, name: str, gradient: Tensor) -> None:
        if name in self._sums:
            gradient.add_(self._sums[name])  # one pass adds in float32 and rounds for the way
        self._sums[name] = gradient
        self._final.add(name)
        while self._unsent and self._unsent[0] in self._final:  # it travels while the earlier layers' backward runs
            self._send_next()

    def _send_next(self) -> None:
        name = self._unsent.popleft()
        self._sums[name] = self._sum_of(name).to(self.weights[name].dtype)
        self._transfers.append(dist.reduce(self._sums[name], self.owners[name], async_op=True))

    def _sum_of(self, name: str) -> Tensor:
        if name not in self._sums:
            self._sums[name] = torch.zeros_like(self.weights[name])
        return self._sums[name]

    def send_the_rest(self) -> None:
        while self._unsent:
            self._send_next()

    def own(self) -> dict[str, Tensor]:
        """It lets go of the others'."""
        self.send_the_rest()
        for transfer in self._transfers:
            transfer.wait()
        self._transfers.clear()
        self._sums = {name: self._sum_of(name) for name in self.weights if self.owners[name] == self.worker.rank}
        return dict(self._sums)
