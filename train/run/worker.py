"""What each training process does, from joining the others to its last step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.workers.compiler import Compiler
from dflash_pipeline.common.workers.ranks import Worker
from dflash_pipeline.common.workers.signals import on_stop_signal
from dflash_pipeline.train.distributed.team import Team

from .checkpoints import SHARED_FOLDER, Checkpoint
from .folder import RUN_FILE
from .loop import Loop
from .spec import RunSpec
from .trainer import Trainer

MEMORY_ADVICE = (
    "Out of GPU memory. Lower --anchors (raise --batch-packs to make up for it), --pack-tokens, --block-size or "
    "--draft-layers, or use more devices, with --fsdp if need be."
)


def work(worker: Worker, spec: RunSpec, resumed: Checkpoint | None) -> None:
    team = Team(worker, spec.stall_timeout)
    with on_stop_signal(team.stop.request), warm_trainer(team, spec) as trainer:
        if not all(team.gather((spec.out / RUN_FILE).exists())):
            raise UserError(f"Some ranks cannot see {spec.out}. {SHARED_FOLDER}")
        if resumed:
            trainer.restore(resumed)
        Loop(spec, team, trainer, resumed.state if resumed else None).run()


@contextmanager
def warm_trainer(team: Team, spec: RunSpec) -> Iterator[Trainer]:
    """Within it the ranks are connected, and compiling anything more is an error."""
    began = time.monotonic()
    compiler = Compiler.for_device(team.device, spec.arithmetic.precision)
    try:
        with team.joined(needs_group=spec.arithmetic.fsdp):
            trainer = Trainer(spec, team, compiler)
            with compiler.warmed(trainer.warm_up):
                if team.worker.leads and compiler.compiles:
                    say(f"Loaded and warmed up in {time.monotonic() - began:.0f} s.")
                yield trainer
    except torch.OutOfMemoryError:
        raise UserError(MEMORY_ADVICE) from None
