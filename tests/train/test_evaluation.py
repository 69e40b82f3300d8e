import json
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import torch
import transformers

from dflash_pipeline.api import EvalSettings, UserError, evaluate
from dflash_pipeline.train.evaluate import command as evaluation
from dflash_pipeline.train.evaluate import speculation
from dflash_pipeline.train.evaluate.speculation import Verifier, decode
from dflash_pipeline.train.model.config import DrafterConfig
from dflash_pipeline.train.model.drafter import Drafter
from support import dflash, load_target, make_target, relative_error, solo_features, train_to, write_rows


def evaluated(drafter, target, **options):
    return evaluate(EvalSettings(drafter=drafter, target=target, **{"max_new_tokens": 12, "devices": "cpu"} | options))


@pytest.mark.parametrize(
    ("kind", "replays"), [("dense", False), ("sliding", False), ("hybrid", False), ("hybrid", True)]
)
def test_rejected_tokens_leave_no_trace_in_the_target(targets, kind, replays):
    model, ids = load_target(targets(kind)), torch.randint(300, (40,), generator=torch.Generator().manual_seed(0))
    features, logits = solo_features(model, ids, [1, 3])
    verifier, at = Verifier(model, [1, 3], drafts=3), 10
    verifier.replays |= replays
    verifier.prefill(ids[:at])
    for kept in (1, 4, 2, 3, 1, 1, 4):
        found = verifier.verify(torch.cat([ids[at : at + kept], torch.full((4 - kept,), 7)]))
        for ours, expected in zip(found, (logits, features)):
            assert relative_error(ours[:kept], expected[at : at + kept]) < 1e-4
        verifier.keep(kept)
        at += kept


def chi_square_p(arch, draws=1500):
    """How likely the counts of whole three-token outputs are under the target's own distribution."""
    torch.manual_seed(0)
    shape = {"vocab_size": 3, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 16}
    config = transformers.Qwen3Config(**shape, num_attention_heads=1, num_key_value_heads=1, initializer_range=0.15)
    target, choices = (
        transformers.Qwen3ForCausalLM(config).eval(),
        {"mask_token": 0, "block_size": 3, "sliding": (False,)},
    )
    drafter = Drafter(DrafterConfig.for_target(config.to_dict(), arch=arch, taps=(0,), selector_top_k=2, **choices))
    for weight in drafter.parameters():
        weight.data.normal_(std=1.0 if weight.dim() == 1 else 0.3)
    outputs = torch.tensor(list(product(range(3), repeat=3)))
    with torch.no_grad():
        logits = target(torch.cat([torch.tensor([[1, 2]]).expand(27, 2), outputs], 1)).logits[:, 1:-1]
    expected = draws * (logits / 0.8).softmax(2).gather(2, outputs[..., None]).prod(1)[:, 0]
    decoded = [decode(target, drafter, [1, 2], 3, temperature=0.8) for _ in range(draws)]
    assert 0.1 < sum(one.gains == [2] for one in decoded) / draws < 0.9  # drafts are both accepted and rejected
    counts = Counter(tuple(one.tokens) for one in decoded)
    statistic = ((torch.tensor([counts[tuple(row)] for row in outputs.tolist()]) - expected).square() / expected).sum()
    return float(torch.special.gammaincc(torch.tensor(13.0), statistic / 2))


@pytest.mark.parametrize("arch", ["dflash", "dflash2", "dspark"])
def test_sampled_output_follows_the_targets_distribution(arch):
    assert chi_square_p(arch) > 0.001


def test_that_check_would_catch_resampling_from_the_target_instead_of_the_residual(monkeypatch):
    def biased(drafts, chances, logits, temperature):
        own, wanted = speculation.sample(logits, temperature)
        p, q = (rows.gather(1, drafts[:, None])[:, 0] for rows in (wanted, chances))
        count = int((torch.rand_like(q) * q < p).cumprod(0).sum())
        return torch.cat([drafts[:count], own[count : count + 1]])

    monkeypatch.setattr(speculation, "accept", biased)
    assert chi_square_p("dflash") < 1e-6


def test_drafters_are_compared_by_slot_source_and_context(tmp_path, run, cache, target):
    train_to(tmp_path / "other", cache, steps=2, arch="dspark")
    files = [write_rows(tmp_path / f"{n}.jsonl", [{"prompt": "the cat " * n}]) for n in (1, 200)]
    arguments = [
        "eval",
        "--drafter",
        run,
        "--drafter",
        tmp_path / "other/drafter",
        "--target",
        target,
        "--devices",
        "cpu",
    ]
    arguments += ["--data", files[0], "--data", files[1], "--max-new-tokens", 12]
    result = json.loads(dflash(*arguments, "--json").stdout)
    assert result["lossless"] is True and result["speedup"] > 0
    assert [len(drafter["by_slot"]) for drafter in result["drafters"]] == [3, 4]
    for drafter in result["drafters"]:
        assert drafter["acceptance_length"] == pytest.approx(1 + sum(drafter["by_slot"]))
        assert list(drafter["by_source"]) == list(map(str, files)) and 1 <= drafter["best_draft_tokens"] <= 4
        assert list(drafter["by_context_length"]) == ["under 256", "under 512"]
    assert dflash(*arguments).stdout.splitlines()[-1].startswith("Acceptance length")


def test_the_best_draft_length_weighs_gain_against_cost(run, target, data, monkeypatch):
    def steady(target, drafter, *_):
        return speculation.Decoded([1] * 9, [4, 2, 1, 1], 1.0, 0.0)

    monkeypatch.setattr(evaluation, "decode", steady)
    for costs, best in (([1, 1, 1], 3), ([1, 2, 3], 1)):
        monkeypatch.setattr(evaluation, "verifying_seconds", lambda *_, costs=costs: costs)
        assert evaluated(run, target, data=data, limit=1).drafters[0].best_draft_tokens == best


def test_a_caches_held_out_prompts_and_sampling(run, cache, target):
    result = evaluated(run, target, cache=cache, temperature=1, draft_tokens=2)
    assert (result.prompts, result.lossless, len(result.drafters[0].by_slot)) == (6, None, 2)


def test_a_different_output_is_reported_with_its_logit_margin(tmp_path, run, target, monkeypatch):
    seen = {}

    def altered(model, drafter, prompt, *rest):
        decoded = decode(model, drafter, prompt, *rest)
        seen["ids"], seen["token"] = prompt + decoded.tokens[:2], decoded.tokens[2]
        return replace(decoded, tokens=[*decoded.tokens[:2], 5, *decoded.tokens[3:]]) if drafter else decoded

    monkeypatch.setattr(evaluation, "decode", altered)
    result = evaluated(run, target, data=write_rows(tmp_path / "one.jsonl", [{"prompt": "cat"}]))
    (found,), logits = (
        result.drafters[0].divergences,
        solo_features(load_target(target), torch.tensor(seen["ids"]), [1])[1][-1],
    )
    assert result.lossless is False and found.position == 2
    assert found.margin == pytest.approx(float(logits[seen["token"]] - logits[5]), abs=1e-3)


def test_a_drafter_of_another_target_is_refused(tmp_path, run, target, data):
    with pytest.raises(UserError, match="num_hidden_layers 6, not 8"):
        evaluated(run, make_target(tmp_path, num_hidden_layers=8), data=data)
    with pytest.raises(UserError, match="not a DFlash drafter"):
        evaluated(target, target, data=data)
