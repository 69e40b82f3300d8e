"""Muon and AdamW on masters: the float32 copies of the parameters that this rank owns."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from dflash_pipeline.common.workers.fp8 import is_projection
from dflash_pipeline.train.model.architectures import is_own_matrix

from .feature_loss import FEATURE_HEAD
from .newton_schulz import normalised, orthogonalize

ADAMW_UPDATE_RMS = 0.2  # Muon's update is scaled to this, so that one learning rate suits both
BETA1 = 0.9
BETA2 = 0.95
EPS = 1e-8
WEIGHT = "weight"  # in a checkpoint, the kind of the masters


@dataclass(frozen=True)
class OptimizerRecipe:
    muon: bool  # for the matrices
    weight_decay: float  # on the matrices
    momentum: float  # Muon's

    def uses_muon(self, name: str) -> bool:
        return self.muon and is_matrix(name)

    def bytes_per_weight(self, name: str) -> int:
        """The master and the momentum, and AdamW's variance."""
        return 8 if self.uses_muon(name) else 12


class MuonState(NamedTuple):
    momentum: Tensor


class AdamState(NamedTuple):
    momentum: Tensor
    variance: Tensor
    updates: Tensor


def is_matrix(name: str) -> bool:
    """Whether a parameter maps hidden states to hidden states, unlike norms and tables with a line for each token."""
    in_a_layer = name.startswith("layers.") and is_projection(name)
    return in_a_layer or name in ("fc.weight", FEATURE_HEAD) or is_own_matrix(name)


class Optimizer:
    def __init__(self, masters: dict[str, Tensor], recipe: OptimizerRecipe) -> None:
        self.masters = masters
        self.weight_decay = recipe.weight_decay
        self.momentum = recipe.momentum
        self.muon: dict[str, MuonState] = {}
        self.adam: dict[str, AdamState] = {}
        for name, master in masters.items():
            if recipe.uses_muon(name):
                self.muon[name] = MuonState(torch.zeros_like(master))
            else:
                self.adam[name] = AdamState(torch.zeros_like(master), torch.zeros_like(master), master.new_zeros(()))

    def update(self, gradients: dict[str, Tensor], lr: float, scale: float = 1.0) -> None:
        """Applies `gradients` times `scale` to the masters that they name. It may overwrite them."""
        for name, gradient in gradients.items():
            if name in self.muon:
                self._muon(name, gradient, scale, lr)
            else:
                self._adamw(name, _scaled(gradient, scale), lr)

    def forget(self) -> None:
        """Makes it as if no update had been taken."""
        for tensor in self._states().values():
            tensor.zero_()

    def tensors(self) -> dict[str, Tensor]:
        """Everything that a checkpoint holds, as KIND/NAME."""
        return {f"{WEIGHT}/{name}": master for name, master in self.masters.items()} | self._states()

    def _states(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, state in (self.muon | self.adam).items():
            tensors |= {f"{kind}/{name}": tensor for kind, tensor in state._asdict().items()}
        return tensors

    def _muon(self, name: str, gradient: Tensor, scale: float, lr: float) -> None:
        master = self.masters[name]
        direction = _unit_direction(self.muon[name].momentum, gradient, scale, self.momentum)
        if self.weight_decay:
            master.mul_(1 - lr * self.weight_decay)
        master.add_(orthogonalize(direction), alpha=-lr * ADAMW_UPDATE_RMS * max(master.shape) ** 0.5)

    def _adamw(self, name: str, gradient: Tensor, lr: float) -> None:
        state = self.adam[name]
        adamw(
            params=[self.masters[name]],
            grads=[gradient],
            exp_avgs=[state.momentum],
            exp_avg_sqs=[state.variance],
            max_exp_avg_sqs=[],
            state_steps=[state.updates],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=BETA1,
            beta2=BETA2,
            lr=lr,
            weight_decay=self.weight_decay if is_matrix(name) else 0.0,
            eps=EPS,
        )


def _unit_direction(momentum: Tensor, gradient: Tensor, scale: float, decay: float) -> Tensor:
    """Moves `momentum` towards `gradient` × `scale`, and gives Nesterov's direction with a norm of 1."""
    if momentum.is_cuda:
        from .momentum_kernels import unit_direction  # Triton comes only with a torch for GPUs

        return unit_direction(momentum, gradient, scale, decay)
    gradient = _scaled(gradient, scale)
    momentum.lerp_(gradient, 1 - decay)
    return normalised(gradient.lerp_(momentum, decay))


def _scaled(gradient: Tensor, scale: float) -> Tensor:
    return gradient.float().mul_(scale)
