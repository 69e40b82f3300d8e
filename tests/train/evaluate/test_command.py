import json
from dataclasses import replace

import pytest
import torch

from dflash_pipeline.api import EvalSettings, UserError, evaluate
from dflash_pipeline.train.evaluate import command as evaluation
from dflash_pipeline.train.evaluate import results, speculation
from dflash_pipeline.train.evaluate.speculation import decode
from support.chats import write_rows
from support.commands import dflash, train_to
from support.hubs import MODEL, hub_server
from support.processes import finish, start
from support.results import files_of
from support.targets import load_target, make_target, solo_features


def evaluated(drafter, target, **options):
    return evaluate(EvalSettings(drafter=drafter, target=target, **{"max_new_tokens": 12, "devices": "cpu"} | options))


def test_drafters_are_compared_by_slot_source_and_context(tmp_path, run, cache, target):
    train_to(tmp_path / "other", cache, steps=2, arch="dspark")
    files = [write_rows(tmp_path / f"{n}.jsonl", [{"prompt": "the cat " * n}]) for n in (1, 200)]
    arguments = ["eval", "--drafter", run, "--drafter", tmp_path / "other/drafter"]
    arguments += ["--target", target, "--devices", "cpu"]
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
        monkeypatch.setattr(results, "verifying_seconds", lambda *_, costs=costs: costs)
        assert evaluated(run, target, data=data, limit=1).drafters[0].best_draft_tokens == best


def test_a_caches_held_out_prompts_and_sampling(run, cache, target):
    result = evaluated(run, target, cache=cache, temperature=1, draft_tokens=2)
    assert (result.prompts, result.lossless, len(result.drafters[0].by_slot)) == (6, None, 2)


def test_a_different_output_is_reported_with_its_logit_margin(tmp_path, run, target, monkeypatch):
    plain = []

    def altered(model, drafter, prompt, rules):
        decoded = decode(model, drafter, prompt, rules)
        if drafter is None:
            plain[:] = prompt + decoded.tokens[:3]
            return decoded
        return replace(decoded, tokens=[*decoded.tokens[:2], 5, *decoded.tokens[3:]])

    monkeypatch.setattr(evaluation, "decode", altered)
    result = evaluated(run, target, data=write_rows(tmp_path / "one.jsonl", [{"prompt": "cat"}]))
    (found,) = result.drafters[0].divergences
    _, logits = solo_features(load_target(target), torch.tensor(plain[:-1]), [1])
    assert result.lossless is False and found.position == 2
    assert found.margin == pytest.approx(float(logits[-1, plain[-1]] - logits[-1, 5]), abs=1e-3)


def test_a_drafter_of_another_target_is_refused(tmp_path, run, target, data):
    with pytest.raises(UserError, match="num_hidden_layers 6, not 8"):
        evaluated(run, make_target(tmp_path, num_hidden_layers=8), data=data)
    with pytest.raises(UserError, match="not a DFlash drafter"):
        evaluated(target, target, data=data)


def test_a_revision_chooses_the_commit_of_a_target_on_the_hub(tmp_path, run, target, data):
    with hub_server(tmp_path) as hub:
        hub.push("main", {"config.json": b"{}"})
        hub.push("v1", files_of(target))
        command = ["eval", "--target", MODEL, "--revision", "v1", "--drafter", run, "--data", data, "--devices", "cpu"]
        printed = finish(start(*command, "--limit", 1, "--max-new-tokens", 4, env=hub.environment))
    assert "Acceptance length" in printed


def test_the_largest_seed_is_taken(run, target, data):
    assert evaluated(run, target, data=data, limit=1, temperature=1.0, seed=2**64 - 1).prompts == 1
