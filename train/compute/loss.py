"""The loss of a pack's blocks. Logits exist for a chunk of blocks at a time, whose gradient is taken at once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dflash_pipeline.train.model.drafter import Drafter, LogitBias, Scores, States

from .head import Head, Pulls
from .labels import Labels
from .recipe import LossRecipe
from .shortlist import Shortlister

CHUNK_SLOTS = 2048  # with the whole head. A shortlist takes more, since the host must launch 100 kernels for a chunk.


class Outcome(NamedTuple):
    loss: Tensor  # a weighted sum: a step is normalised as a whole
    weight: Tensor
    accepted: Tensor  # [blocks]: how many tokens each block has right before its first wrong one
    live_slots: Tensor


class _Gradients:
    """The main loss's gradient with respect to what the logits are made from, collected chunk by chunk."""

    def __init__(self, hidden: Tensor, bias: LogitBias | None) -> None:
        self.hidden = hidden
        self.bias = bias
        self.of_hidden: list[Tensor] = []
        self.of_bias_states: list[Tensor] = []
        self.of_bias_weight = hidden.new_zeros(()) if bias is None else torch.zeros_like(bias.weight)

    def add_chunk(self, head: Head, pulls: Pulls, bias: LogitBias | None) -> None:
        if bias is None:
            self.of_hidden.append(head.hidden_gradient(pulls))
            return
        of_logits = head.logit_gradient(pulls)  # the bias learns for every token, so none may be left out
        self.of_hidden.append(of_logits @ head.weight)
        self.of_bias_states.append(of_logits @ bias.weight)
        self.of_bias_weight += of_logits.T @ bias.states

    def backward(self, other_losses: list[Tensor]) -> None:
        """Autograd takes it from here, together with those."""
        roots: dict[Tensor, Tensor] = {self.hidden: torch.cat(self.of_hidden).view_as(self.hidden)}
        if self.bias is not None:
            roots[self.bias.states] = torch.cat(self.of_bias_states).view_as(self.bias.states)
            roots[self.bias.weight] = self.of_bias_weight
        roots |= {loss: torch.ones_like(loss) for loss in other_losses}
        torch.autograd.backward(list(roots), list(roots.values()))


class Loss:
    def __init__(self, model: Drafter, head: Head, recipe: LossRecipe, sampled: bool = False) -> None:
        """With `sampled`, each chunk that is trained on has logits for only a shortlist of tokens."""
        self.model = model
        self.head = head
        self.recipe = recipe
        self.shortlister = Shortlister.of(head) if sampled else None

    def __call__(
        self, states: States, labels: Labels, backward: bool, side_loss: Callable[[Tensor], Tensor] | None = None
    ) -> Outcome:
        """`side_loss` takes the slots' weights. It adds to the gradient, but not to the loss that is reported."""
        hidden = states.hidden
        bias = self.model.logit_bias(labels.previous)
        gradients = _Gradients(hidden, bias) if backward else None
        scores = self._scores(hidden, bias, labels, gradients)

        prediction = self.model.predict(states, labels.previous, bias, scores)
        loss = (scores.losses * scores.weights).sum()
        if prediction.extra_loss is not None:
            loss = loss + prediction.extra_loss.detach()
        is_right = (prediction.tokens == labels.tokens) & labels.live
        accepted = is_right.int().cumprod(1).sum(1)
        outcome = Outcome(loss, scores.weights.sum(), accepted, labels.live.sum())
        if gradients is not None:
            other_losses = [] if prediction.extra_loss is None else [prediction.extra_loss]
            if side_loss is not None:
                other_losses.append(side_loss(scores.weights))
            gradients.backward(other_losses)
        return outcome

    def _scores(self, hidden: Tensor, bias: LogitBias | None, labels: Labels, gradients: _Gradients | None) -> Scores:
        shortlister = self.shortlister if gradients and bias is None else None  # a bias learns for every token
        chunk_slots = CHUNK_SLOTS if shortlister is None else shortlister.most_slots(CHUNK_SLOTS)
        block_size = self.model.config.first_slot + hidden.shape[1]
        chunk_blocks = max(chunk_slots // block_size, 1)
        chunk_scores = []
        for first in range(0, len(hidden), chunk_blocks):
            chunk = slice(first, first + chunk_blocks)
            own_labels = Labels(*(field[chunk] for field in labels))
            if shortlister is None:
                own_bias = None if bias is None else LogitBias(bias.states[chunk].flatten(0, 1), bias.weight)
                chunk_scores.append(self._score(self.head, hidden[chunk], own_bias, own_labels, gradients))
            else:
                vocabulary, head = shortlister(hidden[chunk], own_labels)
                scores = self._score(head, hidden[chunk], None, own_labels.within(vocabulary), gradients)
                chunk_scores.append(scores._replace(candidates=vocabulary.tokens[scores.candidates]))
        return Scores(*(torch.cat(parts) for parts in zip(*chunk_scores)))

    @torch.no_grad()
    def _score(
        self, head: Head, hidden: Tensor, bias: LogitBias | None, labels: Labels, gradients: _Gradients | None
    ) -> Scores:
        """Works on a chunk's slots as one flat list. Its logits are freed on return, before the next are made."""
        live = labels.live
        logits = head.logits(hidden.flatten(0, 1))
        if bias is not None:
            logits.addmm_(bias.states, bias.weight.T)
        best = head.top_tokens(logits, self.model.candidates)

        ids = torch.cat([labels.tokens[:, :, None], labels.top_ids], 2).flatten(0, 1)
        logprobs = logits.gather(1, ids).float() - best.normaliser[:, None]
        slots = self.recipe.slot_losses(logprobs, labels.top_logprobs.flatten(0, 1))
        weights = self.recipe.slot_weights(live, slots.label_chance.view(live.shape))
        if gradients is not None:
            gradients.add_chunk(head, Pulls(logits, best.normaliser, ids, slots.strengths * weights.view(-1, 1)), bias)

        is_candidate = best.ids[:, :, None] == ids[:, None, :]
        candidate_shares = (is_candidate * slots.wanted[:, None, :]).sum(2)
        flat = Scores(
            slots.losses, weights.flatten(), slots.overlap, best.normaliser, best.ids, best.logits, candidate_shares
        )
        return Scores(*(part.unflatten(0, live.shape) for part in flat))
