"""One rank's part of a run: the drafter and its optimizer, and what a step and a validation do with them."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dflash_pipeline.common.cache.keys import VALIDATION
from dflash_pipeline.common.cache.reader import FeatureCache
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage.checksums import json_checksum
from dflash_pipeline.common.workers import fp8
from dflash_pipeline.common.workers.compiler import Compiler
from dflash_pipeline.common.workers.devices import compute_dtype
from dflash_pipeline.train.compute.forward import Decoding, PackStep
from dflash_pipeline.train.compute.head import Head
from dflash_pipeline.train.compute.loss import Loss
from dflash_pipeline.train.compute.optimizer import Optimizer
from dflash_pipeline.train.data.order import Packing, PackPlan
from dflash_pipeline.train.data.pack import Pack, PackReader, PackShape
from dflash_pipeline.train.distributed.parallel import Replicated, Sharded
from dflash_pipeline.train.distributed.team import WAITING, Team
from dflash_pipeline.train.model.drafter import empty_drafter, initial_weight
from dflash_pipeline.train.resolve import Job

from .checkpoints import FEATURE_SCALE, SERVED_FC, Checkpoint

CLIP_NORM = 1.0


@dataclass(frozen=True)
class Totals:
    """Sums over the packs of all ranks."""

    loss: float
    weight: float
    tokens: float
    live_slots: float
    reached: list[float]  # live blocks with at least n tokens right, from n = 0
    data_wait: float  # seconds, on the rank that waited longest

    @property
    def mean_loss(self) -> float:
        return self.loss / self.weight if self.weight else 0.0

    @property
    def by_slot(self) -> list[float]:
        return [count / max(self.reached[0], 1) for count in self.reached[1:]]

    @property
    def acceptance_length(self) -> float:
        return 1 + sum(self.by_slot)


class Trainer:
    def __init__(self, job: Job, team: Team, compiler: Compiler) -> None:
        self.job, self.team, self.compiler, self.device = job, team, compiler, team.device
        settings, config, device, dtype = job.settings, job.config, team.device, compute_dtype(team.device)
        caches = [FeatureCache.open(url) for url in settings.cache]
        shape = PackShape(settings.pack_tokens, settings.anchors, config.block_size, fixed=bool(compiler.backend))
        self.reader = PackReader(caches, shape, device)
        rms = caches[0].calibration().rms.to(device)
        scale = rms.log2().round().exp2() if settings.feature_scaling else torch.ones_like(rms)
        self.decodings = [Decoding(cache.manifest.entry_format, cache.encoding(device), scale) for cache in caches]
        frozen = caches[0].frozen_weights().to(device, dtype)
        use_fp8 = settings.precision == "fp8"
        head = Head(frozen.head, compiler, settings.head_gradient == "sparse", use_fp8)
        model = empty_drafter(config)
        if use_fp8:
            fp8.convert_projections(model.layers)
        self.ranks = (Sharded if settings.fsdp else Replicated)(model, team.worker, device)
        self.step = PackStep(model, frozen.embedding, Loss(model, head, job.recipe), self.decodings, compiler)
        owned = [name for name, owner in self.ranks.owners.items() if owner == team.worker.rank]
        masters = {name: self._initial(name, self.ranks.weights[name].shape) for name in owned}
        self.optimizer = Optimizer(masters, settings.optimizer == "muon", settings.weight_decay)
        self.ranks.publish(masters)

    def _initial(self, name: str, shape: torch.Size) -> Tensor:
        if self.job.init and name in self.job.init.places:
            weight = self.job.init.tensor(name).to(self.device, torch.float32, copy=True)
            return weight * self.decodings[0].scale if name == "fc.weight" else weight
        return initial_weight(name, shape, int(json_checksum([self.job.settings.seed, name])[:15], 16), self.device)

    def warm_up(self) -> None:
        """Runs everything that a step or a validation will, on blank packs, and leaves no trace in the weights."""
        caches = range(len(self.decodings))
        self.team.watchdog.doing("compiling")
        blanks = [self.reader.blank(cache) for cache in caches for _ in range(2)]  # a first pack and a further one
        self.accumulate(iter(blanks).__next__, len(blanks), backward=True)
        self.update(self.ranks.collect(), 1, 0)
        for state in self.optimizer.states.values():
            for tensor in state.values():
                tensor.zero_()
        if self.job.held_out:
            self.accumulate((self.reader.blank(cache, VALIDATION) for cache in caches).__next__, len(caches), False)

    def share(self, packing: Packing, first: int, count: int) -> list[PackPlan | None]:
        """This rank's part of `count` packs. All parts are equally long, so every rank makes the same collectives."""
        rank, world = self.team.worker.rank, self.team.worker.world
        places = range(rank, -(-count // world) * world, world)
        return [packing.plan(first + place) if place < count else None for place in places]

    def accumulate(self, next_pack: Callable[[], Pack], count: int, backward: bool) -> Totals:
        """Runs `count` packs. If any rank cannot get one, all of them finish the round and then raise its error."""
        # Under FSDP the whole weights exist only while their layer runs.
        with nullcontext() if self.job.settings.fsdp else fp8.weights_held(self.step.model):
            return self._accumulate(next_pack, count, backward)

    def _accumulate(self, next_pack: Callable[[], Pack], count: int, backward: bool) -> Totals:
        slots = torch.arange(self.job.config.draft_tokens + 1, device=self.device)
        sums, tokens = torch.zeros(3 + len(slots), dtype=torch.float64, device=self.device), 0
        failure, waited = None, 0.0
        for number in range(count):
            self.team.watchdog.doing("reading data")
            began = time.perf_counter()
            try:
                self.team.stop.raise_if_requested()
                pack = self.reader.blank() if failure else next_pack()
            except UserError as error:
                failure, pack = error, self.reader.blank()
            waited += time.perf_counter() - began
            self.team.watchdog.doing("computing")
            if backward:
                self.ranks.before_pack(first=number == 0, last=number == count - 1)
            pack = pack.to(self.device)
            outcome, following = self.step(pack, backward), pack.blocks[2]
            sums[:3] += torch.stack([outcome.loss, outcome.weight, following.clamp_max(len(slots) - 1).sum()])
            sums[3:] += ((outcome.runs[:, None] >= slots) & (following[:, None] > 0)).sum(0)
            tokens += pack.real_tokens
        waits = [waited * (rank == self.team.worker.rank) for rank in range(self.team.worker.world)]
        own = torch.tensor([*waits, tokens, failure is not None], dtype=sums.dtype).to(sums, non_blocking=True)
        summed = self.team.sum(torch.cat([own, sums])).tolist()
        tokens_of_all, failures, loss, weight, live_slots, *reached = summed[len(waits) :]
        if failures:
            raise next(error for error in self.team.gather(failure) if error)
        return Totals(loss, weight, tokens_of_all, live_slots, reached, max(summed[: len(waits)]))

    def update(self, gradients: dict[str, Tensor], weight: float, lr: float) -> float:
        """Applies the gradients of a loss summed over `weight`, unless their norm, which it returns, is not finite."""
        norms = [gradient.norm().double() for gradient in gradients.values()]
        squares = sum((norm.square() for norm in norms), torch.zeros(1, dtype=torch.float64, device=self.device))
        norm = self.team.sum(squares).item() ** 0.5 / weight
        if norm < torch.inf:
            self.team.watchdog.doing("updating the weights")
            for gradient in gradients.values():
                gradient.mul_(CLIP_NORM / max(norm, CLIP_NORM) / weight)
            self.optimizer.update(gradients, lr)
            self.team.watchdog.doing(WAITING)
            self.ranks.publish(self.optimizer.masters)
        return norm

    def validate(self, while_waiting: Callable[[], None]) -> dict[str, Any] | None:
        if not (plans := self.share(self.job.held_out, 0, len(self.job.held_out))):
            return None
        with self.reader.ahead(plans, self.job.settings.follow, while_waiting) as next_pack:
            totals = self.accumulate(next_pack, len(plans), backward=False)
        return {"loss": totals.mean_loss, "acceptance_length": totals.acceptance_length, "by_slot": totals.by_slot}

    def tensors(self) -> dict[str, Tensor]:
        """This rank's part of a checkpoint. fc's owner adds fc as it is served, so exporting needs no cache."""
        tensors, decoding = self.optimizer.tensors(), self.decodings[0]
        if (fc := self.optimizer.masters.get("fc.weight")) is not None:
            tensors |= {SERVED_FC: decoding.codec.blind(fc / decoding.scale).bfloat16(), FEATURE_SCALE: decoding.scale}
        return tensors

    def restore(self, checkpoint: Checkpoint) -> None:
        self.team.watchdog.doing("loading a checkpoint")
        with checkpoint.reading() as files:
            for key, tensor in self.optimizer.tensors().items():
                tensor.copy_(files[key].get_tensor(key))
        self.ranks.publish(self.optimizer.masters)
