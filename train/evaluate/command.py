"""`dflash eval`: what drafters gain in real speculative decoding, against plain decoding of the same prompts."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from dflash_pipeline.common.cache import FeatureCache
from dflash_pipeline.common.console import show_progress
from dflash_pipeline.common.data.resolve import load_template, open_reader
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.target.config import load_config
from dflash_pipeline.common.target.decoder import stop_tokens
from dflash_pipeline.common.target.hub import pinned
from dflash_pipeline.common.target.weights import load_model
from dflash_pipeline.common.workers.devices import device_groups
from dflash_pipeline.train.model.drafter import Drafter
from dflash_pipeline.train.model.saved import SavedDrafter
from dflash_pipeline.train.settings import EvalSettings

from .prompts import Prompt, held_out_prompts, prompts_from_data
from .results import Baseline, DrafterResult, summarise
from .speculation import Decoded, DecodingRules, decode

WARM_UP_TOKENS = 4
SEED_STRIDE = 1_000_003  # so that neighbouring seeds share no prompt's draws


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
    target_name = pinned(str(settings.target), settings.revision)
    config = load_config(target_name)
    template = load_template(settings)
    names = [str(name) for name in settings.drafter]
    saved = [_open_drafter(name, config.to_dict(), settings.draft_tokens) for name in names]
    if settings.cache:
        prompts = held_out_prompts(FeatureCache.open(settings.cache), template, settings.skip, settings.limit)
    else:
        prompts = prompts_from_data(open_reader(settings, template, config.vocab_size), config.max_position_embeddings)

    target = load_model(target_name, devices)
    drafters = [drafter.load(target.device, target.dtype) for drafter in saved]
    stops = stop_tokens(target, template.end_token)
    rules = DecodingRules(settings.max_new_tokens, stops, settings.temperature, settings.draft_tokens)
    plain, *drafted = _decode_all(target, [None, *drafters], prompts, rules, settings.seed)

    baseline = Baseline(target, rules, prompts, plain)
    results = [summarise(name, drafter, answers, baseline) for name, drafter, answers in zip(names, drafters, drafted)]
    first = results[0]
    return Evaluation(first.acceptance_length, first.speedup, first.lossless, len(prompts), results)


def _open_drafter(name: str, target_config: dict[str, Any], draft_tokens: int | None) -> SavedDrafter:
    drafter = SavedDrafter.open(name)
    drafter.warn_if_changed()
    drafter.config.require_target(target_config, name)
    if draft_tokens and draft_tokens > drafter.config.draft_tokens:
        raise UserError(f"--draft-tokens is more than the {drafter.config.draft_tokens} that {name} drafts.")
    return drafter


def _decode_all(
    target: Any, contenders: list[Drafter | None], prompts: list[Prompt], rules: DecodingRules, seed: int
) -> list[list[Decoded]]:
    """The answers of each contender. They take turns, so that a change in the machine's speed hits them all alike."""
    answers: list[list[Decoded]] = [[] for _ in contenders]
    with show_progress("Decoding", len(prompts), "prompts") as progress:
        for contender in contenders:  # the first passes load kernels, and must not be timed
            decode(target, contender, prompts[0].ids, replace(rules, max_new_tokens=WARM_UP_TOKENS))
        for done, prompt in enumerate(prompts, 1):
            for contender, own_answers in zip(contenders, answers):
                torch.manual_seed((seed * SEED_STRIDE + done) % 2**64)
                own_answers.append(decode(target, contender, prompt.ids, rules))
            progress.update(done)
    for own_answers in answers:
        if not any(answer.gains for answer in own_answers):
            raise UserError("The target ended every answer at its first token, which leaves nothing to measure.")
    return answers
