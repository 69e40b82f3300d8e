"""One rank's part of a run: the drafter and its optimizer, and what a step and a validation do with them."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain, product

import torch
from torch import Tensor, nn

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.cache.followers import Follower
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage.checksums import json_checksum
from dflash_pipeline.common.workers import fp8
from dflash_pipeline.common.workers.compiler import Compiler
from dflash_pipeline.common.workers.devices import compute_dtype
from dflash_pipeline.train.compute.attention import TILE
from dflash_pipeline.train.compute.feature_loss import add_feature_head
from dflash_pipeline.train.compute.feature_maps import feature_maps
from dflash_pipeline.train.compute.optimizer import Optimizer, is_matrix
from dflash_pipeline.train.compute.pack_pass import PackPass
from dflash_pipeline.train.data.feed import PackFeed
from dflash_pipeline.train.data.following import Following, Seat
from dflash_pipeline.train.data.order import PackPlan
from dflash_pipeline.train.data.pack import Pack, PackReader
from dflash_pipeline.train.distributed.parallel import Replicated, Sharded
from dflash_pipeline.train.distributed.sums import MOST_NARROW_PACKS
from dflash_pipeline.train.distributed.team import WAITING, Team
from dflash_pipeline.train.model.architectures import empty_drafter
from dflash_pipeline.train.model.layers import ends_a_sublayer

from .checkpoints import Checkpoint
from .spec import RunSpec
from .state import CacheId, Validation
from .tensor_files import FC, FEATURE_SCALE, OWN, SERVED_FC, opened
from .totals import Tally, Totals
from .validation import Validator

CLIP_NORM = 1.0


@dataclass(frozen=True)
class StepResult:
    totals: Totals
    lr: float
    gradient_norm: float  # before clipping
    seconds: float

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.gradient_norm)


class Trainer:
    """All ranks must make the same calls in the same order, since each has collectives in it.

    After a step the new weights are still arriving, and each method waits for those that it reads. Under NCCL any
    collective waits for them all, so one between two steps takes away their overlap with the next pack.
    """

    def __init__(self, spec: RunSpec, team: Team, compiler: Compiler) -> None:
        self.spec = spec
        self.team = team
        self.compiler = compiler
        self.device = team.device
        caches = [FeatureCache.open(url) for url in spec.data.caches]
        for cache, expected in zip(caches, spec.description.inputs.caches):
            if CacheId(cache.identity, cache.calibration_checksum()) != expected:
                raise UserError(f"The cache {cache.url} is not the one that this command found there at its start.")
        data = spec.data
        shape = replace(spec.pack_shape, tile=TILE if compiler.compiles else None)
        self.reader = PackReader(caches, shape, self.device)
        scaling = spec.arithmetic.feature_scaling
        self.feature_maps = feature_maps(caches, scaling, spec.init is not None, self.device, data.training.weights)
        self.view = self.feature_maps[0].view

        use_fp8 = spec.arithmetic.precision == "fp8"
        frozen = caches[0].frozen_weights().to(self.device, compute_dtype(self.device))
        self.model = empty_drafter(spec.drafter)
        if spec.init:
            self.model.own = spec.init.own_weights(self.device, compute_dtype(self.device))
        self.model.fc = nn.Linear(len(self.view.scale), spec.drafter.hidden, bias=False, device="meta")  # maybe narrow
        if spec.loss.feature_loss:
            add_feature_head(self.model, use_fp8)
        if use_fp8:  # but not in fc: an attention sink's features would take up a tensor's whole range
            fp8.convert_projections(self.model.layers)
        self.parallel = self._parallelism()
        head_gradient = spec.arithmetic.head_gradient
        self.pack_pass = PackPass.of(self.model, frozen, spec.loss, self.feature_maps, compiler, head_gradient, use_fp8)
        self.validator = Validator(spec, team, self.reader, self.pack_pass)

        owned = [name for name, owner in self.parallel.owners.items() if owner == team.worker.rank]
        self.optimizer = Optimizer({name: self._initial_weight(name) for name in owned}, spec.optimizer)
        self.parallel.publish(self.optimizer.masters)

    @property
    def packs_each(self) -> int:
        """In a step."""
        return math.ceil(self.spec.data.batch_packs / self.team.worker.world)

    def _parallelism(self) -> Replicated | Sharded:
        if self.spec.arithmetic.fsdp:
            return Sharded(self.model, self.team.worker, self.device)
        narrow_sums = []
        if self.spec.arithmetic.precision == "fp8" and self.packs_each <= MOST_NARROW_PACKS:
            narrow_sums = [name for name, _ in self.model.named_parameters() if is_matrix(name)]
        return Replicated(self.model, self.team.worker, self.device, narrow_sums)

    def _initial_weight(self, name: str) -> Tensor:
        init = self.spec.init
        if init and name in init.places:
            weight = init.tensor(name).to(self.device, torch.float32, copy=True)
            if name == FC:
                weight *= self.view.scale
            return self.model.inherited(name, weight)
        seed = int(json_checksum([self.spec.seed, name])[:15], 16)  # so it does not matter which rank draws it
        weight = torch.zeros(self.parallel.weights[name].shape, device=self.device)
        if self.spec.zero_outputs and ends_a_sublayer(name):
            return weight
        self.model.initialize(name, weight, torch.Generator(self.device).manual_seed(seed), self.pack_pass.embedding)
        return weight

    def warm_up(self) -> None:
        """Runs everything that a step or a validation will, on blank packs, and leaves no trace in the weights."""
        self.team.watchdog.doing("compiling")
        block_sizes = (True, False) if self.spec.schedule.short_steps else (False,)
        for kind, short_blocks in product(self.spec.data.training.kinds(), block_sizes):
            blank = self.reader.blank(kind.cache, is_long=kind.is_long, short_blocks=short_blocks)
            self.accumulate(iter([blank, blank]), 2, backward=True)  # a first and a further
            self.update(self.parallel.collect(), weight=1, lr=0)
        self.optimizer.forget()
        self.parallel.wait_for_weights()
        self.validator.warm_up()

    def training_packs(self, steps: range) -> PackFeed:
        """This rank's packs for those steps, counted from 0."""
        return self._feed(chain.from_iterable(map(self._plans, steps)), self._following(steps))

    def _plans(self, step: int) -> list[PackPlan | None]:
        data = self.spec.data
        worker = self.team.worker
        short_blocks = self.spec.has_short_blocks(step)
        plans = data.training.share(data.positions(step), worker.rank, worker.world)
        return [plan and replace(plan, short_blocks=short_blocks) for plan in plans]

    def _following(self, steps: range) -> Following | None:
        data = self.spec.data
        worker = self.team.worker
        ranks_with_packs = min(worker.world, data.batch_packs)
        positions = range(steps.start * data.batch_packs, steps.stop * data.batch_packs)
        if data.training.rolling_cache is None or worker.rank >= ranks_with_packs:
            return None
        if data.is_trial and not data.training.rolls_within(positions):
            return None
        seat = Seat(Follower(data.follower, worker.rank), ranks_with_packs, data.is_trial)
        store = self.reader.caches[data.training.rolling_cache].store
        return Following(store, seat, data.training, positions, self.team.stop)

    def step(self, packs: Iterator[Pack], lr: float) -> StepResult:
        """It returns while a GPU is still at the update, so that the host is ahead when the next pack begins.

        The rest of the update thus counts in the seconds of the next step.
        """
        began = time.perf_counter()
        totals = self.accumulate(packs, self.packs_each, backward=True)
        gradients = self.parallel.collect()
        norm = math.nan
        if math.isfinite(totals.loss):
            norm = self.update(gradients, totals.weight or 1, lr)
        return StepResult(totals, lr, norm, time.perf_counter() - began)

    def validate(self) -> Validation | None:
        self.parallel.wait_for_weights()
        return self.validator.validate()

    def accumulate(self, packs: Iterator[Pack], count: int, backward: bool, sends: bool = True) -> Totals:
        """Runs `count` packs. If a rank cannot get one, it runs blanks instead, and then all ranks raise its error.

        Unless it `sends` them, a replica's gradients set out only when they are collected, and can be timed apart.
        """
        tally = Tally(self.spec.drafter.draft_tokens, self.device)
        failure = None
        # Under FSDP the whole weights exist only while their layer runs.
        with nullcontext() if self.spec.arithmetic.fsdp else fp8.weights_held_from_first_call(self.model.layers):
            for number in range(count):
                self.team.watchdog.doing("reading data")
                began = time.perf_counter()
                try:
                    self.team.stop.raise_if_requested()
                    pack = self.reader.blank() if failure else next(packs)
                except UserError as error:
                    failure = error
                    pack = self.reader.blank()
                tally.data_wait += time.perf_counter() - began

                self.team.watchdog.doing("computing")
                if backward:
                    self.parallel.before_pack(first=number == 0, last=sends and number == count - 1)
                pack = pack.to(self.device)
                tally.add(pack, self.pack_pass(pack, backward))
        if backward and sends:
            self.parallel.after_packs()
        own = tally.totals()
        self.team.raise_any(failure)
        return Totals.over_ranks(self.team.gather(own))

    def update(self, gradients: dict[str, Tensor], weight: float, lr: float) -> float:
        """Applies the gradients of a loss summed over `weight`, unless their norm, which it returns, is not finite."""
        norm = self.gradient_norm(gradients) / weight
        if not math.isfinite(norm):
            return norm
        clipping = CLIP_NORM / max(norm, CLIP_NORM)
        scale = clipping / weight
        masters = self.optimizer.masters
        self.parallel.update_and_send(masters, lambda name: self.update_master(name, gradients[name], scale, lr))
        return norm

    def gradient_norm(self, gradients: dict[str, Tensor]) -> float:
        """Of all ranks' own gradients together."""
        squares = torch.zeros(1, dtype=torch.float64, device=self.device)
        for gradient in gradients.values():
            squares += torch.linalg.vector_norm(gradient, dtype=torch.float32).double().square()
        return self.team.sum(squares).item() ** 0.5

    def update_master(self, name: str, gradient: Tensor, scale: float, lr: float) -> None:
        """Applies `gradient` times `scale`, and may overwrite it."""
        self.team.watchdog.doing("updating the weights")
        with self.view.updating(self.optimizer.masters[FC] if name == FC else None):
            self.optimizer.update({name: gradient}, lr, scale)
        self.team.watchdog.doing(WAITING)

    def tensors(self) -> dict[str, Tensor]:
        """This rank's part of a checkpoint. fc's owner adds all else that is served, so exporting needs no more."""
        self.parallel.wait_for_weights()
        tensors = self.optimizer.tensors()
        if FC in self.optimizer.masters:
            tensors[SERVED_FC] = self.view.served(self.optimizer.masters[FC]).bfloat16()
            tensors[FEATURE_SCALE] = self.view.scale
            tensors |= {f"{OWN}/{name}": tensor for name, tensor in self.model.own.tensors().items()}
        return tensors

    def restore(self, checkpoint: Checkpoint) -> None:
        self.team.watchdog.doing("loading a checkpoint")
        with opened(checkpoint) as stored:
            # In format 1 this is all that a checkpoint keeps of a calibration.
            if not stored.tensor(FEATURE_SCALE).equal(self.view.scale.cpu()):
                raise UserError(
                    f"{checkpoint.folder} was trained on features of another scale, so the first cache has been "
                    "rebuilt since. Restore it to resume, or choose a new --out."
                )
            for key, tensor in self.optimizer.tensors().items():
                tensor.copy_(stored.tensor(key))
        self.parallel.publish(self.optimizer.masters)

    def _feed(self, plans: Iterable[PackPlan | None], following: Following | None = None) -> PackFeed:
        return PackFeed(self.reader, plans, self.spec.data.follow, self.team.watchdog, self.team.stop, following)
