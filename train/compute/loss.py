"""The loss of a pack's blocks. Logits exist for a chunk at a time, whose gradient is taken in the same pass."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_pipeline.train.model.drafter import Drafter

from .head import Head

CHUNK_ROWS = 2048
PAPER_GAMMAS = {2: 1.0, 8: 4.0, 10: 5.0, 16: 7.0, 64: 23.0}  # 8, 10 and 16 are the paper's; the ends extend its line


def paper_gamma(block_size: int) -> float:
    return float(np.interp(block_size, list(PAPER_GAMMAS), list(PAPER_GAMMAS.values())))


@dataclass(frozen=True)
class LossRecipe:
    weighting: str
    gamma: float
    distill: float
    teacher_temperature: float
    l1: float


class Labels(NamedTuple):
    """For each slot that predicts: [blocks, slots], and [blocks, slots, top_k] for the teacher."""

    tokens: Tensor
    previous: Tensor  # the token before each label
    live: Tensor  # false past the end of the supervised span
    top_ids: Tensor
    top_logprobs: Tensor


class Scores(NamedTuple):
    """[blocks, slots], and [blocks, slots, candidates] for the last three."""

    losses: Tensor
    weights: Tensor
    overlap: Tensor  # between the drafter's distribution and the teacher's
    candidates: Tensor  # the drafter's best tokens
    candidate_logits: Tensor
    candidate_targets: Tensor  # how much of the label's distribution each one has


class Outcome(NamedTuple):
    loss: Tensor  # a weighted sum: a step is normalised as a whole
    weight: Tensor
    runs: Tensor  # [blocks]: how many tokens in a row each block has right


class Loss:
    def __init__(self, model: Drafter, head: Head, recipe: LossRecipe) -> None:
        self.model, self.head, self.recipe = model, head, recipe
        self.candidates = model.config.selector_top_k if model.candidate_selector else 1

    def __call__(self, hidden: Tensor, labels: Labels, backward: bool) -> Outcome:
        """`hidden` is the drafter's output, [blocks, slots, hidden]."""
        markov = self.model.markov_head
        # What the logits depend on: `hidden`, and for DSpark the Markov states and their projection.
        inputs = [hidden, markov.markov_w1(labels.previous), markov.markov_w2.weight] if markov else [hidden]
        per_block, shared = [part.detach() for part in inputs[:2]], [part.detach() for part in inputs[2:]]
        scores, gradients, shared_gradients = [], [], [torch.zeros_like(part) for part in shared]
        size = max(CHUNK_ROWS // self.model.config.block_size, 1)
        for chunk in (slice(first, first + size) for first in range(0, len(hidden), size)):
            parts = [part[chunk].flatten(0, 1) for part in per_block] + shared
            chunk_scores, pulled = self._score(Labels(*(label[chunk] for label in labels)), *parts)
            scores.append(chunk_scores)
            if backward:
                found = self._pull_back(pulled, *parts[1:])
                gradients.append(found[:2])
                for total, gradient in zip(shared_gradients, found[2:]):
                    total += gradient
            del pulled  # the logits, before the next chunk's are made
        outcome, extra = self._finish(Scores(*map(torch.cat, zip(*scores))), labels, *inputs[:2])
        if backward:
            joined = [torch.cat(pieces).view_as(part) for part, pieces in zip(inputs, zip(*gradients))]
            roots = [*zip(inputs, joined + shared_gradients), *((loss, None) for loss in extra)]
            torch.autograd.backward(*zip(*roots))
        return outcome

    def _score(self, labels: Labels, hidden: Tensor, *markov: Tensor) -> tuple[Scores, tuple[Tensor, ...]]:
        recipe, shape = self.recipe, labels.tokens.shape
        logits = self.head.logits(hidden)
        if markov:
            logits.addmm_(markov[0], markov[1].T)
        best_logits, best, normaliser = self.head.top_tokens(logits, self.candidates)
        ids = torch.cat([labels.tokens[..., None], labels.top_ids], 2).flatten(0, 1)  # the label, then the teacher's
        logprobs = logits.gather(1, ids).float() - normaliser[:, None]
        teacher = (labels.top_logprobs.flatten(0, 1) / recipe.teacher_temperature).softmax(1)
        wanted = torch.cat([torch.full_like(teacher[:, :1], 1 - recipe.distill), recipe.distill * teacher], 1)
        probabilities = logprobs.exp()
        overlap = probabilities[:, 1:].minimum(teacher).sum(1)
        losses = (1 - recipe.l1) * -(wanted * logprobs).sum(1) + recipe.l1 * 2 * (1 - overlap)
        short = F.pad(probabilities[:, 1:] * (probabilities[:, 1:] < teacher), (1, 0))
        weights = self._weights(labels.live, probabilities[:, 0].view(shape))
        pulls = ((1 - recipe.l1) * wanted + recipe.l1 * 2 * short) * weights.view(-1, 1)
        targets = ((best[:, :, None] == ids[:, None, :]) * wanted[:, None, :]).sum(2)
        per_slot = losses, weights.flatten(), overlap, best, best_logits, targets
        return Scores(*(part.unflatten(0, shape) for part in per_slot)), (logits, normaliser, ids, pulls)

    def _weights(self, live: Tensor, label_probabilities: Tensor) -> Tensor:
        weights = live.float()
        if self.recipe.weighting != "decay":  # D-PACE: the acceptance length that hangs on each slot
            survival = (0.5 + 0.5 * label_probabilities).cumprod(1) * weights
            weights = survival.flip(1).cumsum(1).flip(1)
        if self.recipe.weighting != "dpace":
            weights = weights * (-torch.arange(live.shape[1], device=live.device) / self.recipe.gamma).exp()
        return weights

    def _pull_back(self, pulled: tuple[Tensor, ...], *markov: Tensor) -> list[Tensor]:
        if not markov:
            return [self.head.hidden_gradient(*pulled)]
        gradient = self.head.logit_gradient(*pulled)  # every row of the Markov head learns, so none may be left out
        return [gradient @ self.head.weight, gradient @ markov[1], gradient.T @ markov[0]]

    def _finish(self, scores: Scores, labels: Labels, hidden: Tensor, *markov: Tensor) -> tuple[Outcome, list[Tensor]]:
        """Adds the losses of the small heads, which autograd differentiates, and counts the correct tokens."""
        choices, extra = scores.candidates[..., 0], []
        if self.model.candidate_selector is not None:
            logits = scores.candidate_logits + self.model.candidate_selector(hidden, labels.previous, scores.candidates)
            extra.append(-((scores.candidate_targets * logits.log_softmax(2)).sum(2) * scores.weights).sum())
            choices = scores.candidates.gather(2, logits.argmax(2, keepdim=True))[..., 0]
        if self.model.confidence_head is not None:
            confidence = self.model.confidence_head(hidden, *markov)
            extra.append(
                F.binary_cross_entropy_with_logits(confidence, scores.overlap, scores.weights, reduction="sum")
            )
        loss = sum((part.detach() for part in extra), (scores.losses * scores.weights).sum())
        runs = ((choices == labels.tokens) & labels.live).int().cumprod(1).sum(1)
        return Outcome(loss, scores.weights.sum(), runs), extra
