"""Data parallelism. Each parameter has one owner, which receives its gradient, updates it and sends it back.

So the optimizer's memory and Muon's arithmetic are shared among the ranks, with whole matrices in one place.
`Replicated` and `Sharded` are used alike: `before_pack` and a backward pass for each pack, `collect`, and `publish`.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dflash_pipeline.common.workers.devices import compute_dtype
from dflash_pipeline.common.workers.ranks import Worker


def assign_owners(model: nn.Module, world: int) -> dict[str, int]:
    """The largest parameters first, each to the rank that has the least so far."""
    owners = {}
    loads = [0] * world
    for name, weight in sorted(model.named_parameters(), key=lambda item: -item[1].numel()):
        rank = loads.index(min(loads))
        owners[name] = rank
        loads[rank] += weight.numel()
    return owners


class _Transfer(NamedTuple):
    gradient: Tensor  # on its owner, the sum over the ranks once the work is done
    work: Any


class Replicated:
    """Every rank holds the whole drafter, and adds up its packs' gradients in float32."""

    def __init__(self, model: nn.Module, worker: Worker, device: torch.device) -> None:
        self.worker = worker
        self.owners = assign_owners(model, worker.world)
        model.to(compute_dtype(device)).to_empty(device=device)
        self.weights = dict(model.named_parameters())
        self._sums = {name: torch.zeros_like(weight, dtype=torch.float32) for name, weight in self.weights.items()}
        self._is_first_pack = False
        self._is_last_pack = False
        self._transfers: dict[str, _Transfer] = {}
        for name, weight in self.weights.items():
            weight.register_post_accumulate_grad_hook(partial(self._take_gradient, name))

    def before_pack(self, first: bool, last: bool) -> None:
        self._is_first_pack = first
        self._is_last_pack = last

    def _take_gradient(self, name: str, weight: Any) -> None:
        if self._is_first_pack:
            self._sums[name].copy_(weight.grad)
        else:
            self._sums[name].add_(weight.grad)
        weight.grad = None
        if self._is_last_pack and self.worker.world > 1:  # it travels while the earlier layers' backward runs
            gradient = self._sums[name].to(weight.dtype)
            self._transfers[name] = _Transfer(gradient, dist.reduce(gradient, self.owners[name], async_op=True))

    def collect(self) -> dict[str, Tensor]:
        """The gradients of this rank's own parameters, summed over all packs of all ranks."""
        own = {name: total for name, total in self._sums.items() if self.owners[name] == self.worker.rank}
        for name, transfer in self._transfers.items():
            transfer.work.wait()
            if name in own:
                own[name].copy_(transfer.gradient)
        self._transfers.clear()
        return own

    @torch.no_grad()
    def publish(self, masters: dict[str, Tensor]) -> None:
        """Gives every rank the new values of the parameters, each from its owner."""
        for name, master in masters.items():
            self.weights[name].copy_(master)
        if self.worker.world > 1:
            for name, weight in self.weights.items():
                dist.broadcast(weight, self.owners[name])


class Sharded:
    """FSDP2: a rank holds a slice of each weight and gradient, and gathers a layer at a time for every pack."""

    def __init__(self, model: Any, worker: Worker, device: torch.device) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        self.model = model
        self.worker = worker
        self.device = device
        self.owners = assign_owners(model, worker.world)
        policy = MixedPrecisionPolicy(compute_dtype(device), torch.float32, cast_forward_inputs=False)
        mesh = init_device_mesh(device.type, (worker.world,))
        for layer in model.layers:
            fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)  # the loss uses its small heads
        self.weights = dict(model.to_empty(device=device).named_parameters())

    def before_pack(self, first: bool, last: bool) -> None:
        if first:
            for weight in self.weights.values():
                weight.grad = None

    def collect(self) -> dict[str, Tensor]:
        own = {}
        for name, weight in self.weights.items():
            mean_over_ranks = weight.grad.full_tensor()
            weight.grad = None
            if self.owners[name] == self.worker.rank:
                own[name] = mean_over_ranks * self.worker.world
        return own

    @torch.no_grad()
    def publish(self, masters: dict[str, Tensor]) -> None:
        from torch.distributed.tensor import distribute_tensor

        self.model.reshard()  # validation has no backward pass to do it
        for name, weight in self.weights.items():
            whole = masters[name] if name in masters else torch.empty(weight.shape, device=self.device)
            dist.broadcast(whole, self.owners[name])
            weight.copy_(distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None))
