"""Data parallelism. Each parameter has one owner, which receives its gradient, updates it and sends it back.

So the optimizer's memory and Muon's arithmetic are shared among the ranks, with whole matrices in one place.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dflash_pipeline.common.workers.devices import compute_dtype
from dflash_pipeline.common.workers.ranks import Worker
from dflash_pipeline.train.model.drafter import Drafter


def assign_owners(model: Drafter, world: int) -> dict[str, int]:
    loads, owners = [0] * world, {}
    for name, weight in sorted(model.named_parameters(), key=lambda item: -item[1].numel()):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += weight.numel()
    return owners


class Replicated:
    """Every rank holds the whole drafter, and adds up its packs' gradients in float32."""

    def __init__(self, model: Drafter, worker: Worker, device: torch.device) -> None:
        self.worker, self.owners = worker, assign_owners(model, worker.world)
        self.weights = dict(model.to(compute_dtype(device)).to_empty(device=device).named_parameters())
        self.sums = {name: torch.zeros_like(weight, dtype=torch.float32) for name, weight in self.weights.items()}
        self.first = self.last = False
        self.sending: dict[str, tuple[Tensor, Any]] = {}
        for name, weight in self.weights.items():
            weight.register_post_accumulate_grad_hook(lambda weight, name=name: self._take(name, weight))

    def before_pack(self, first: bool, last: bool) -> None:
        self.first, self.last = first, last

    def _take(self, name: str, weight: Any) -> None:
        (self.sums[name].copy_ if self.first else self.sums[name].add_)(weight.grad)
        weight.grad = None
        if self.last and self.worker.world > 1:  # travels while the earlier layers' backward runs
            message = self.sums[name].to(weight.dtype)
            self.sending[name] = message, dist.reduce(message, self.owners[name], async_op=True)

    def collect(self) -> dict[str, Tensor]:
        """The gradients of this rank's own parameters, summed over all packs of all ranks."""
        for name, (message, work) in self.sending.items():
            work.wait()
            if self.owners[name] == self.worker.rank:
                self.sums[name].copy_(message)
        self.sending.clear()
        return {name: total for name, total in self.sums.items() if self.owners[name] == self.worker.rank}

    @torch.no_grad()
    def publish(self, masters: dict[str, Tensor]) -> None:
        for name, master in masters.items():
            self.weights[name].copy_(master)
        for name, weight in self.weights.items() if self.worker.world > 1 else ():
            dist.broadcast(weight, self.owners[name])


class Sharded:
    """FSDP2: a rank holds a slice of each weight and gradient, and gathers a layer at a time for every pack."""

    def __init__(self, model: Any, worker: Worker, device: torch.device) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        self.model, self.worker, self.owners, self.device = model, worker, assign_owners(model, worker.world), device
        policy = MixedPrecisionPolicy(compute_dtype(device), torch.float32, cast_forward_inputs=False)
        mesh = init_device_mesh(device.type, (worker.world,))
        for module in (*model.layers, model):  # the root stays gathered, since the loss uses its small heads
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=module is not model)
        self.weights = dict(model.to_empty(device=device).named_parameters())

    def before_pack(self, first: bool, last: bool) -> None:
        for weight in self.weights.values() if first else ():
            weight.grad = None

    def collect(self) -> dict[str, Tensor]:
        gradients = {}
        for name, weight in self.weights.items():
            mean, weight.grad = weight.grad.full_tensor(), None
            if self.owners[name] == self.worker.rank:
                gradients[name] = mean * self.worker.world
        return gradients

    @torch.no_grad()
    def publish(self, masters: dict[str, Tensor]) -> None:
        from torch.distributed.tensor import distribute_tensor

        self.model.reshard()  # validation has no backward pass to do it
        for name, weight in self.weights.items():
            whole = masters[name] if name in masters else torch.empty(weight.shape, device=self.device)
            dist.broadcast(whole, self.owners[name])
            weight.copy_(distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None))
