"""`dflash eval`: what drafters gain in real speculative decoding, against plain decoding of the same prompts."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.console import show_progress
from dflash_pipeline.common.data.resolve import load_template, open_reader
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.target.config import load_config
from dflash_pipeline.common.target.decoder import stop_tokens
from dflash_pipeline.common.target.weights import load_model
from dflash_pipeline.common.workers.devices import device_groups
from dflash_pipeline.train.model.drafter import Drafter
from dflash_pipeline.train.model.saved import SavedDrafter
from dflash_pipeline.train.settings import EvalSettings

from .prompts import Prompt, held_out_prompts, prompts_from_data
from .speculation import Decoded, decode, verifying_seconds

SHORTEST_CONTEXT_BAND = 256


@dataclass(frozen=True)
class Divergence:
    """Where greedy output first differs from plain decoding's."""

    source: str
    line: int
    position: int
    margin: float  # between the target's logits for the two tokens. Rounding explains a margin near 0.


@dataclass(frozen=True)
class DrafterResult:
    drafter: str
    acceptance_length: float
    speedup: float
    lossless: bool | None  # None when sampling, where outputs agree only in distribution
    tokens: int
    by_slot: list[float]  # the share of passes that accepted at least 1, 2, ... drafts
    by_source: dict[str, float]
    by_context_length: dict[str, float]
    best_draft_tokens: int
    divergences: list[Divergence]


@dataclass(frozen=True)
class Evaluation:
    """The first three fields are those of the first drafter."""

    acceptance_length: float
    speedup: float
    lossless: bool | None
    prompts: int
    drafters: list[DrafterResult]


def evaluate(settings: EvalSettings) -> Evaluation:
    """Decodes each prompt plainly and with each drafter, one at a time on the first device."""
    devices = device_groups(settings.devices, settings.gpus_per_target)[0]
    config, template = load_config(str(settings.target)), load_template(settings)
    saved = [SavedDrafter.open(name) for name in settings.drafter]
    for name, drafter in zip(settings.drafter, saved):
        drafter.config.require_target(config.to_dict(), str(name))
        if (settings.draft_tokens or 0) > drafter.config.draft_tokens:
            raise UserError(f"--draft-tokens is more than the {drafter.config.draft_tokens} that {name} drafts.")
    if settings.cache:
        prompts = held_out_prompts(FeatureCache.open(settings.cache), template, settings.skip, settings.limit)
    else:
        prompts = prompts_from_data(open_reader(settings, template, config.vocab_size), config.max_position_embeddings)
    target = load_model(str(settings.target), devices)
    drafters = [drafter.load(target.device, target.dtype) for drafter in saved]
    stops = stop_tokens(target, template.end_token)

    def run(drafter: Drafter | None, prompt: Prompt, tokens: int) -> Decoded:
        return decode(target, drafter, prompt.ids, tokens, stops, settings.temperature, settings.draft_tokens)

    contenders: list[Drafter | None] = [None, *drafters]
    outputs: list[list[Decoded]] = [[] for _ in contenders]
    with show_progress("Decoding", len(prompts), "prompts") as progress:
        for contender in contenders:  # the first passes load kernels, and must not be timed
            run(contender, prompts[0], 4)
        for done, prompt in enumerate(prompts, 1):
            for contender, decoded in zip(contenders, outputs):
                torch.manual_seed(settings.seed * 1_000_003 + done)
                decoded.append(run(contender, prompt, settings.max_new_tokens))
            progress.update(done)
    if not all(any(one.gains for one in decoded) for decoded in outputs):
        raise UserError("The target ended every answer at its first token, which leaves nothing to measure.")
    results = [
        _summarise(str(name), drafter, target, prompts, outputs[0], decoded, settings)
        for name, drafter, decoded in zip(settings.drafter, drafters, outputs[1:])
    ]
    return Evaluation(results[0].acceptance_length, results[0].speedup, results[0].lossless, len(prompts), results)


def _summarise(
    name: str,
    drafter: Drafter,
    target: Any,
    prompts: list[Prompt],
    plain: list[Decoded],
    drafted: list[Decoded],
    settings: EvalSettings,
) -> DrafterResult:
    gains = np.array([gain for decoded in drafted for gain in decoded.gains])
    most = settings.draft_tokens or drafter.config.draft_tokens
    by_slot = [float((gains > slot).mean()) for slot in range(1, most + 1)]
    by_source, by_band = defaultdict(list), defaultdict(list)
    for prompt, decoded in zip(prompts, drafted):
        for gain, context in zip(decoded.gains, len(prompt.ids) + np.cumsum([0, *decoded.gains])):
            by_source[prompt.source].append(gain)
            by_band[max(2 ** int(context).bit_length(), SHORTEST_CONTEXT_BAND)].append(gain)
    typical = sorted(prompts, key=lambda prompt: len(prompt.ids))[len(prompts) // 2]
    counts = np.arange(1, most + 1)
    drafting = sum(decoded.drafting_seconds for decoded in drafted) / len(gains)
    timed = drafting + np.array(verifying_seconds(target, drafter.config.taps, typical.ids, most))
    costs = np.polyval(np.polyfit(counts, timed, min(most - 1, 1)), counts)  # a line through the timing noise
    greedy = not settings.temperature
    divergences = [
        _divergence(target, p, a, b) for p, a, b in zip(prompts, plain, drafted) if greedy and a.tokens != b.tokens
    ]
    return DrafterResult(
        drafter=name,
        acceptance_length=float(gains.mean()),
        speedup=_rate(drafted) / _rate(plain),
        lossless=not divergences if greedy else None,
        tokens=int(gains.sum()),
        by_slot=by_slot,
        by_source={source: float(np.mean(values)) for source, values in by_source.items()},
        by_context_length={f"under {band}": float(np.mean(by_band[band])) for band in sorted(by_band)},
        best_draft_tokens=int(counts[np.argmax((1 + np.cumsum(by_slot)) / costs)]),
        divergences=divergences,
    )


def _rate(outputs: list[Decoded]) -> float:
    return sum(sum(decoded.gains) for decoded in outputs) / sum(decoded.seconds for decoded in outputs)


@torch.no_grad()
def _divergence(target: Any, prompt: Prompt, plain: Decoded, drafted: Decoded) -> Divergence:
    at = next(n for n, (ours, theirs) in enumerate(zip(plain.tokens, drafted.tokens)) if ours != theirs)
    ids = torch.tensor([prompt.ids + plain.tokens[:at]], device=target.device)
    logits = target(input_ids=ids, use_cache=False, logits_to_keep=1).logits[0, -1].float()
    return Divergence(prompt.source, prompt.line, at, abs(float(logits[plain.tokens[at]] - logits[drafted.tokens[at]])))
