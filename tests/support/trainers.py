"""A trainer outside any run, to look at single packs and steps."""

import torch

from dflash_pipeline.api import TrainSettings
from dflash_pipeline.common.workers.compiler import Compiler
from dflash_pipeline.common.workers.ranks import Worker
from dflash_pipeline.train.distributed.team import Team
from dflash_pipeline.train.resolve import resolve
from dflash_pipeline.train.run.trainer import Trainer

from .commands import TINY_RUN
from .results import relative_error

USUAL_TOKENS = range(0, 8192, 16)


def tiny_spec(cache, **options):
    return resolve(TrainSettings(cache=cache, out="unused", **TINY_RUN | options))


def fresh_trainer(cache, backend=None, device="cpu", **options):
    spec = tiny_spec(cache, **options)
    compiler = Compiler(backend) if backend else Compiler.for_device(torch.device(device), spec.arithmetic.precision)
    return Trainer(spec, Team(Worker(0, 1, [device]), stall_timeout=600), compiler)


def make_trainer(cache, backend=None, device="cpu", **options):
    """Its weights are random throughout, so that parts which start as no change count too."""
    trainer = fresh_trainer(cache, backend, device, **options)
    generator = torch.Generator().manual_seed(0)
    for name, master in trainer.optimizer.masters.items():
        master.copy_(0.1 * torch.randn(master.shape, generator=generator))
        if name.endswith("norm.weight"):
            master += 1
        if name.endswith("base_kernel"):
            master[:, 0] += 1
    trainer.parallel.publish(trainer.optimizer.masters)
    return trainer


def first_pack(trainer):
    return trainer.reader.read(trainer.spec.data.training.plan(0))


def step_gradients(trainer, step=0):
    """Those of that step's packs, and their loss."""
    with trainer.training_packs(range(step, step + 1)) as packs:
        totals = trainer.accumulate(packs, trainer.spec.data.batch_packs, backward=True)
    gradients = {name: gradient.cpu().float() / totals.weight for name, gradient in trainer.parallel.collect().items()}
    return gradients | {"loss": torch.tensor(totals.mean_loss)}


def errors_against(expected, found):
    return {name: relative_error(found[name], gradient) for name, gradient in expected.items()}


def fix_candidates(trainer):
    """Which tokens make a slot's best few depends on rounding. This gives DFlash 2's selector the same ones always."""
    assert trainer.pack_pass.loss.shortlister is None, "A shortlist would not have them."
    if trainer.model.config.arch == "lilicorr":
        return offer_true_tokens(trainer)
    head = trainer.pack_pass.loss.head
    top_tokens = head.top_tokens

    def usual_tokens(logits, k):
        best = top_tokens(logits, k)
        ids = torch.tensor(USUAL_TOKENS, device=logits.device).expand(len(logits), -1)
        return best._replace(ids=ids, logits=logits.gather(1, ids).float())

    head.top_tokens = usual_tokens


def offer_true_tokens(trainer):
    """LiLiCorr learns only while the candidates hold the true path, which a random drafter's never do."""
    predict = trainer.model.predict

    def with_true_tokens(states, previous, bias, scores):
        ranks = torch.arange(trainer.model.candidates, device=previous.device)
        candidates = previous.roll(-1, 1)[..., None] ^ (ranks - 2).remainder(len(ranks))
        shares = (ranks == 2).float().expand(candidates.shape).contiguous()
        logits = scores.normaliser[..., None] - 1 - ranks
        offered = scores._replace(candidates=candidates, candidate_logits=logits, candidate_shares=shares)
        return predict(states, previous, bias, offered)

    trainer.model.predict = with_true_tokens
