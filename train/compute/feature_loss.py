"""A second task for each slot: to guess the context state of the token before its label.

That state is `fc`'s summary of the target's features where the target chose the label. It says far more than the
target's best tokens do. Guessing the features themselves gained no more, and takes a matrix as wide as `fc`.

The matrix that guesses is trained and checkpointed with the drafter, and never exported.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_pipeline.common.workers import fp8
from dflash_pipeline.common.workers.compiler import Compiler
from dflash_pipeline.train.model.drafter import Drafter, States
from dflash_pipeline.train.model.layers import linear

MODULE = "feature_head"
FEATURE_HEAD = f"{MODULE}.weight"


def add_feature_head(model: Drafter, use_fp8: bool = False) -> None:
    """Without storage, as the drafter is at first."""
    with torch.device("meta"):
        head = linear(model.config.hidden, model.config.hidden)
    model.add_module(MODULE, fp8.Linear(head.weight) if use_fp8 and fp8.fits(head.weight) else head)


class FeatureLoss:
    def __init__(self, model: Drafter, strength: float, compiler: Compiler) -> None:
        self.head = model.get_submodule(MODULE)
        self.strength = strength
        self._errors = compiler(_errors)

    def __call__(self, states: States, real_tokens: int, places: Tensor, weights: Tensor) -> Tensor:
        """A weighted sum, as the main loss is. `places` and `weights` are [blocks, slots]."""
        context = states.context.detach()  # or fc could learn to give what is easy to guess
        is_real = torch.arange(len(context), device=context.device) < real_tokens
        errors = self._errors(self.head(states.hidden), context, is_real, places)
        return self.strength * (errors * weights).sum()


def _errors(guesses: Tensor, context: Tensor, is_real: Tensor, places: Tensor) -> Tensor:
    """Each token counts alike, however large its state, and what the pack's tokens share is not worth guessing."""
    normalised = F.rms_norm(context.float(), context.shape[1:])
    shared = (normalised * is_real[:, None]).sum(0) / is_real.sum().clamp_min(1)
    return (guesses.float() - (normalised[places] - shared)).square().mean(2)
