"""Muon and AdamW on the float32 masters that this rank owns, and the learning-rate schedule."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from dflash_pipeline.common.workers.devices import compute_dtype

DECAY_SHARE = 0.2
MOMENTUM, BETAS, EPS = 0.95, (0.9, 0.95), 1e-8
NEWTON_SCHULZ, NEWTON_SCHULZ_ROUNDS = (3.4445, -4.7750, 2.0315), 5


@dataclass(frozen=True)
class Schedule:
    """Warm up, hold, decay. Until the decay nothing depends on the length, so a run can be lengthened from there."""

    peak: float
    warmup: int
    steps: int

    @property
    def decay_from(self) -> int:
        return self.steps - math.ceil(DECAY_SHARE * self.steps)

    def rate(self, done: int) -> float:
        decay = (self.steps - done) / (self.steps - self.decay_from + 1) if done >= self.decay_from else 1
        return self.peak * min((done + 1) / self.warmup, 1) * decay


def is_matrix(name: str) -> bool:
    """Whether a parameter maps hidden states to hidden states, unlike norms and tables with a row per token."""
    return name == "fc.weight" or (name.startswith("layers.") and name.endswith("_proj.weight"))


def orthogonalize(matrix: Tensor) -> Tensor:
    """Moves all singular values close to 1. torch's own Muon always does this in bfloat16, which CPUs are slow at."""
    a, b, c = NEWTON_SCHULZ
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix / matrix.norm().clamp_min(1e-12)).to(compute_dtype(matrix.device))
    x = x.T if tall else x
    for _ in range(NEWTON_SCHULZ_ROUNDS):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal().add_(a)
        x = (x.T @ polynomial).T if tall else polynomial @ x  # either way the result keeps the matrix's layout
    return x.T if tall else x


class Optimizer:
    def __init__(self, masters: dict[str, Tensor], muon: bool, weight_decay: float) -> None:
        self.masters, self.weight_decay = masters, weight_decay
        self.states: dict[str, dict[str, Tensor]] = {}
        for name, master in masters.items():
            self.states[name] = {"momentum": torch.zeros_like(master)}
            if not (muon and is_matrix(name)):
                self.states[name] |= {"variance": torch.zeros_like(master), "updates": master.new_zeros(())}

    def update(self, gradients: dict[str, Tensor], lr: float) -> None:
        """Overwrites `gradients`."""
        for decayed in (False, True):
            names = [name for name in self.masters if is_matrix(name) == decayed and "variance" in self.states[name]]
            if names:
                self._adamw(names, gradients, lr, self.weight_decay * decayed)
        for name, master in self.masters.items():
            if "variance" not in self.states[name]:
                momentum = self.states[name]["momentum"].lerp_(gradients[name], 1 - MOMENTUM)
                direction = orthogonalize(gradients[name].lerp_(momentum, MOMENTUM))
                if self.weight_decay:
                    master.mul_(1 - lr * self.weight_decay)
                master.add_(direction, alpha=-lr * 0.2 * max(master.shape) ** 0.5)  # as large as AdamW's update

    def _adamw(self, names: list[str], gradients: dict[str, Tensor], lr: float, weight_decay: float) -> None:
        momenta, variances, updates = (
            [self.states[n][key] for n in names] for key in ("momentum", "variance", "updates")
        )
        weights, slopes = [self.masters[name] for name in names], [gradients[name] for name in names]
        adamw(weights, slopes, momenta, variances, [], updates, fused=True, amsgrad=False, maximize=False,
              beta1=BETAS[0], beta2=BETAS[1], lr=lr, weight_decay=weight_decay, eps=EPS)  # fmt: skip

    def tensors(self) -> dict[str, Tensor]:
        """Everything that a checkpoint holds, as KIND/NAME."""
        states = {f"{kind}/{name}": value for name, state in self.states.items() for kind, value in state.items()}
        return {f"weight/{name}": master for name, master in self.masters.items()} | states
