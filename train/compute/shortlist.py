"""A sampled softmax: a pack's slots get logits for only some of the head's rows.

A few slots get all their logits first, which shows the tokens that this pack is about. Those are listed for sure, and
the others by lot. A token that was listed with a chance of one in n stands for n tokens, so the softmax's sum is right
on average. The lot is priority sampling (Duffield, Lund and Thorup), whose list always has the same length.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dflash_pipeline.train.model.own_weights import ReducedVocabulary

from .head import Head, kept_tokens
from .labels import Labels

PROBED_EVERY = 17  # slots. It is prime, so the probes wander through the places of a block.
LEAST_IMPORTANCE = 1e-20  # so that a blank pack has a list too


class Shortlist(NamedTuple):
    vocabulary: ReducedVocabulary  # whose tokens are rows of the whole head
    head: Head  # of those rows alone


class Shortlister:
    def __init__(self, head: Head, length: int) -> None:
        self.head = head
        self.length = length
        order = torch.randperm(len(head.weight), generator=torch.Generator().manual_seed(0), device="cpu")
        # Evenly spread over (0, 1]: every pack uses these same lots, so a chance excess would never average out.
        self._lots = (order.to(head.weight.device, torch.float32) + 1) / len(order)

    @classmethod
    def of(cls, head: Head) -> "Shortlister | None":
        """None if the vocabulary is too small for a list to pay."""
        length = kept_tokens(len(head.weight))
        return None if length is None else cls(head, length)

    def most_slots(self, with_the_whole_head: int) -> int:
        """That share one list: no more than have as many logits, or than leave room for every label."""
        return min(with_the_whole_head * (len(self.head.weight) // self.length), self.length)

    @torch.no_grad()
    def __call__(self, hidden: Tensor, labels: Labels) -> Shortlist:
        importance = self._importance(hidden, labels)
        priorities = importance / self._lots_for(labels)
        best = priorities.topk(self.length + 1)
        threshold = best.values[-1]  # of the first token that is left out
        tokens = best.indices[:-1].sort().values
        log_counts = (threshold / importance[tokens]).clamp_min(1).log()
        vocabulary = ReducedVocabulary.of(tokens, len(importance))
        return Shortlist(vocabulary, self.head.restricted(tokens, log_counts))

    def _importance(self, hidden: Tensor, labels: Labels) -> Tensor:
        """Of each token: the probability that the drafter and the teacher give it over the pack, or more if a label."""
        live = labels.live.flatten().float()
        probed_live = live[::PROBED_EVERY].contiguous()
        logits = self.head.logits(hidden.flatten(0, 1)[::PROBED_EVERY].contiguous())
        importance = PROBED_EVERY * self.head.probability_of_each_token(logits, probed_live)
        importance.nan_to_num_()  # NaN would outrank the labels. It stays in the gradient, so the step is skipped.
        teacher = labels.top_logprobs.float().softmax(2) * labels.live[..., None]
        importance.index_add_(0, labels.top_ids.flatten(), teacher.flatten())
        importance.index_add_(0, labels.tokens.flatten(), live * len(live))  # as much as all others have together
        return importance.clamp_min_(LEAST_IMPORTANCE)

    def _lots_for(self, labels: Labels) -> Tensor:
        """They differ from pack to pack, but depend on nothing else, so a resumed run draws the same."""
        tokens = torch.arange(len(self._lots), device=self._lots.device)
        return self._lots[(tokens + labels.tokens.sum()) % len(tokens)]
