"""Speculative decoding of one prompt. Its output follows the target's own distribution exactly."""

import copy
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from dflash_pipeline.common.target.decoder import varying_lengths
from dflash_pipeline.common.target.taps import tapped
from dflash_pipeline.common.workers.devices import synchronize
from dflash_pipeline.train.compute.attention import visibility
from dflash_pipeline.train.model.drafter import Drafter, Memory


@dataclass(frozen=True)
class Decoded:
    tokens: list[int]
    gains: list[int]  # the tokens gained by each pass after the prompt's
    seconds: float  # spent on those passes
    drafting_seconds: float


class Verifier:
    """The target with its decoding cache, which can take back the tokens that were rejected."""

    def __init__(self, model: Any, taps: Sequence[int], drafts: int) -> None:
        self.model, self.taps, self.drafts = model, taps, drafts
        self.cache: Any = DynamicCache(config=model.config)
        self.cache_argument = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
        self.recurrent = "linear_attention" in (getattr(model.config, "layer_types", None) or ())
        # A recurrent state cannot be cropped. Newer transformers keep its history; with older ones, go back and replay.
        self.replays = self.recurrent and not hasattr(self.cache, "get_recurrent_states_to_keep")

    def prefill(self, prompt: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self._run(prompt, 1)
        if self.drafts and not self.replays:
            self.cache.activate_past_recording(
                **{"recurrent_states_to_keep": self.drafts + 1} if self.recurrent else {}
            )
        return outputs

    def verify(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [tokens, vocabulary] and features [tokens, taps × hidden]. Follow it with `keep`."""
        self.tokens, self.before = tokens, copy.deepcopy(self.cache) if self.replays and self.drafts else None
        return self._run(tokens, len(tokens))

    def keep(self, count: int) -> None:
        if self.drafts and not self.replays:
            self.cache.crop(count - len(self.tokens))
        elif count < len(self.tokens):
            self.cache = self.before
            self._run(self.tokens[:count], 1)

    def _run(self, tokens: Tensor, logits: int) -> tuple[Tensor, Tensor]:
        memory = {self.cache_argument: self.cache}
        with tapped(self.model, self.taps) as taps:
            out = self.model(input_ids=tokens[None], use_cache=True, logits_to_keep=logits, **memory)
        return out.logits[0].float(), torch.cat(taps, 2)[0] if taps else tokens


class Proposer:
    """The drafter with its keys and values for the context so far."""

    def __init__(self, drafter: Drafter, target: Any) -> None:
        self.drafter, self.config, self.rows = drafter, drafter.config, 0
        self.embedding, self.head = target.get_input_embeddings().weight, target.lm_head
        self.memory: list[Memory] = [[] for _ in drafter.layers]

    def hidden(self, features: Tensor, anchor: Tensor, count: int) -> Tensor:
        """`features` are those of the tokens accepted since the last call, up to the anchor."""
        config, device, slots = self.config, features.device, count + self.config.first_slot
        positions = torch.arange(self.rows, self.rows + len(features) + slots, device=device)
        self.rows += len(features)
        at = positions[len(features)][None]
        masks = {s: visibility(at * 0, at, self.rows, slots, *config.rule(s)) for s in set(config.sliding)}
        x = self.embedding[F.pad(anchor[None], (0, slots - 1), value=config.mask_token)]
        return self.drafter(features, x[None], positions, masks.get, self.memory)[0]

    def propose(self, features: Tensor, anchor: Tensor, count: int, temperature: float) -> tuple[Tensor, Tensor]:
        """`count` tokens, and the distribution that each was drawn from."""
        hidden = self.hidden(features, anchor, count)
        logits, selector, markov = self.head(hidden).float(), self.drafter.candidate_selector, self.drafter.markov_head
        if selector is None and markov is None:
            return sample(logits, temperature)
        if selector is not None:
            best = logits.topk(self.config.selector_top_k)
        drawn, previous = [], anchor
        for slot, row in enumerate(logits):  # each choice depends on the one before
            if selector is not None:
                scores = best.values[slot] + selector(hidden[slot], previous, best.indices[slot])
                row = torch.full_like(row, -torch.inf).scatter(0, best.indices[slot], scores)
            if markov is not None:
                row = row + markov.markov_w2(markov.markov_w1(previous))
            drawn.append(sample(row[None], temperature))
            previous = drawn[-1][0][0]
        return torch.cat([token for token, _ in drawn]), torch.cat([chances for _, chances in drawn])


def sample(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """A token for each row, and the rows' probabilities. Greedy decoding has no use for those, and gets the logits."""
    if not temperature:
        return logits.argmax(1), logits
    probabilities = (logits / temperature).softmax(1)
    return probabilities.multinomial(1)[:, 0], probabilities


def accept(drafts: Tensor, chances: Tensor, logits: Tensor, temperature: float) -> Tensor:
    """The drafts that stand, and one token of the target's own after them."""
    own, wanted = sample(logits, temperature)
    if not temperature:
        return own[: int((drafts == own[:-1]).cumprod(0).sum()) + 1]
    p, q = (rows.gather(1, drafts[:, None])[:, 0] for rows in (wanted, chances))
    count = int((torch.rand_like(q) * q < p).cumprod(0).sum())
    if count < len(drafts) and (shortfall := (wanted[count] - chances[count]).clamp_min(0)).sum() > 0:
        own[count] = shortfall.multinomial(1)[0]
    return torch.cat([drafts[:count], own[count : count + 1]])


@torch.no_grad()
def decode(
    target: Any,
    drafter: Drafter | None,
    prompt: Sequence[int],
    max_new_tokens: int,
    stops: Collection[int] = (),
    temperature: float = 0.0,
    draft_tokens: int | None = None,
) -> Decoded:
    """Without a drafter, this is plain decoding."""
    most = (draft_tokens or drafter.config.draft_tokens) if drafter else 0
    verifier = Verifier(target, drafter.config.taps if drafter else (), most)
    proposer, gains, drafting = Proposer(drafter, target) if drafter else None, [], 0.0
    with varying_lengths():
        logits, features = verifier.prefill(torch.tensor(prompt, device=target.device))
        new = sample(logits, temperature)[0]
        tokens, began = new.tolist(), time.perf_counter()
        while (room := max_new_tokens - len(tokens)) and tokens[-1] not in stops:
            if proposer:
                started = time.perf_counter()
                drafts, chances = proposer.propose(features, new[-1], min(most, room), temperature)
                synchronize(target.device)
                drafting += time.perf_counter() - started
                logits, features = verifier.verify(torch.cat([new[-1:], drafts]))
                new = accept(drafts, chances, logits, temperature)
                verifier.keep(len(new))
                features = features[: len(new)]
            else:
                new = sample(verifier.verify(new)[0], temperature)[0]
            gained = new.tolist()[:room]
            gains.append(next((n + 1 for n, token in enumerate(gained) if token in stops), len(gained)))
            tokens += gained[: gains[-1]]
    return Decoded(tokens, gains, time.perf_counter() - began, drafting)


@torch.no_grad()
def verifying_seconds(target: Any, taps: Sequence[int], prompt: Sequence[int], most: int) -> list[float]:
    """What the target takes to verify 1 to `most` drafts after this prompt: the fastest of three passes each."""
    verifier, seconds = Verifier(target, taps, most), []
    with varying_lengths():
        verifier.prefill(ids := torch.tensor(prompt, device=target.device))
        for drafts in (count for count in range(1, most + 1) for _ in range(3)):
            began = time.perf_counter()
            verifier.verify(ids[-1:].repeat(drafts + 1))
            verifier.keep(1)
            synchronize(target.device)
            seconds.append(time.perf_counter() - began)
    return [min(seconds[first : first + 3]) for first in range(0, len(seconds), 3)]
