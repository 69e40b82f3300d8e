"""Exports, against the DFlash authors' loader and loop and against SpecForge's DSpark."""

import functools
import importlib
import json
import shutil
import sys
import time
import types
from dataclasses import replace

import pytest
import safetensors.torch
import torch
import transformers
from dflash import model as reference

from dflash_pipeline.api import EvalSettings, UserError, evaluate, export
from dflash_pipeline.train.model.config import DrafterConfig
from dflash_pipeline.train.model.saved import SavedDrafter
from dflash_pipeline.train.run import checkpoints
from support import (
    PEERS,
    chat,
    dflash,
    extract_to,
    files_of,
    load_target,
    make_tokenizer,
    make_trainer,
    read_rows,
    relative_error,
    solo_features,
    train_to,
    write_rows,
)

LAYOUTS = [{}, {"sliding_window": 9}, {"arch": "dflash2"}, {"arch": "dflash2", "sliding_window": 3}]


def load_reference(folder):
    kind = getattr(reference, json.loads((folder / "config.json").read_text())["architectures"][0])
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model.requires_grad_(False)


def exported_blocks(tmp_path, trainer, target):
    """Exports the trainer's weights. For some held-out blocks, yields what training computed and the inputs that an
    engine would have: the target's raw features up to the anchor, and the block's embeddings.
    """
    for master in trainer.optimizer.masters.values():
        master.copy_(master.bfloat16())
    trainer.ranks.publish(trainer.optimizer.masters)
    state = checkpoints.State(1, trainer.job.config.to_json(), trainer.job.target, {})
    checkpoints.save(tmp_path / "run", state, trainer.tensors(), trainer.team)
    export(tmp_path / "run", tmp_path / "drafter")
    pack, config = trainer.reader.read(trainer.job.held_out.plan(0)), trainer.job.config
    hidden, labels, blocks = trainer.step.hidden(pack).detach(), trainer.step.labels(pack), []
    for block, (anchor, first, _) in enumerate(pack.blocks.T.tolist()):
        ids = pack.tokens[0, first : anchor + 1]
        slots = torch.tensor([ids[-1], *[config.mask_token] * (config.block_size - 1)])
        inputs = {
            "target_hidden": solo_features(target, ids[:-1], config.taps)[0].bfloat16().float()[None],
            "noise_embedding": target.get_input_embeddings()(slots)[None],
            "position_ids": torch.arange(len(ids) - 1 + config.block_size)[None],
        }
        blocks.append((hidden[block], labels.previous[block], inputs))
    return blocks


@pytest.mark.parametrize(("codec", "options"), [*(("q8", layout) for layout in LAYOUTS), ("pca", {})], ids=str)
def test_the_reference_gives_the_logits_that_training_computed(tmp_path, caches, target, codec, options):
    trainer, model = make_trainer(caches(codec), **options), load_target(target)
    assert len(trainer.decodings[0].scale.unique()) > 1
    blocks, theirs = exported_blocks(tmp_path, trainer, model), load_reference(tmp_path / "drafter")
    for hidden, _, inputs in blocks:
        expected = theirs.compute_logits(theirs(**inputs)[0, 1:], model.lm_head)
        # The pca projection is folded in, and the product rounded to bf16. A scale by powers of two folds exactly.
        assert relative_error(model.lm_head(hidden), expected) < (1e-2 if codec == "pca" else 2e-4)


def test_dspark_gives_specforges_logits_and_confidence(tmp_path, cache, target, monkeypatch):
    package = types.ModuleType("specforge_draft")  # only its model files, as the package itself needs SGLang
    package.__path__ = [str(PEERS / "specforge" / "modeling" / "draft")]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    trainer, model = make_trainer(cache, arch="dspark"), load_target(target)
    blocks, config = (
        exported_blocks(tmp_path, trainer, model),
        transformers.AutoConfig.from_pretrained(tmp_path / "drafter"),
    )
    keys = ("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov")
    config.dflash_config |= {key: getattr(config, key) for key in keys}  # where SpecForge looks for them
    theirs = importlib.import_module("specforge_draft.dspark").DSparkDraftModel(config).float().requires_grad_(False)
    theirs.load_state_dict(safetensors.torch.load_file(tmp_path / "drafter" / "model.safetensors"))
    markov, confidence = trainer.step.model.markov_head, trainer.step.model.confidence_head
    for hidden, previous, inputs in blocks:
        states = theirs(**inputs, is_causal=False)[0]
        logits = theirs.apply_markov_logits(model.lm_head(states), prev_token_ids=previous, hidden_states=states)
        assert relative_error(model.lm_head(hidden) + markov.markov_w2(markov.markov_w1(previous)), logits) < 2e-4
        expected = theirs.predict_confidence(states, prev_token_ids=previous)
        assert relative_error(confidence(hidden, markov.markov_w1(previous)), expected) < 2e-3


@pytest.fixture(scope="module")
def own_answers(tmp_path_factory, targets):
    """For a kind of target: a cache of a few greedy answers, and a file of their prompts."""

    def make(kind):
        folder, target = tmp_path_factory.mktemp(kind), targets(kind)
        prompts = write_rows(
            folder / "prompts.jsonl", [chat(text) for text in ("the cat sat", "two red hats", "we sang")]
        )
        tokenizer, model, rows = make_tokenizer(), load_target(target), []
        for row in read_rows(prompts):  # as tokens, since a random target's text would not tokenize back to them
            ids = tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True)["input_ids"]
            full = model.generate(torch.tensor([ids]), max_new_tokens=41, do_sample=False)[0].tolist()
            rows.append({"input_ids": full, "labels": [-100] * len(ids) + full[len(ids) :]})
        extract_to(folder / "cache", target, write_rows(folder / "answers.jsonl", rows), val_fraction=0)
        return folder / "cache", prompts

    return functools.cache(make)


def overfit(out, cache, steps, **options):
    train_to(out, cache, steps=steps, pack_tokens=256, anchors=128, batch_packs=1, lr=0.02, distill=0, **options)
    return out / "drafter"


def evaluated(drafter, target, prompts):
    return evaluate(EvalSettings(drafter=drafter, target=target, data=prompts, max_new_tokens=41, devices="cpu"))


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_the_reference_loop_gets_the_same_acceptance_length(tmp_path, own_answers, target, options, monkeypatch):
    monkeypatch.setattr(reference, "_cuda_time", time.perf_counter)
    cache, prompts = own_answers("dense")
    drafter = overfit(tmp_path, cache, 14, **options)  # half trained, so that blocks fail at every slot
    theirs, model, tokenizer, gains = load_reference(drafter), load_target(target), make_tokenizer(), []
    for row in read_rows(prompts):
        ids = tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True, return_tensors="pt")[
            "input_ids"
        ]
        gains += reference.dflash_generate(
            theirs, model, ids, 41, [tokenizer.eos_token_id], return_stats=True
        ).acceptance_lengths
    result = evaluated(drafter, target, prompts)
    assert len(set(gains)) >= 3 and result.lossless
    assert result.acceptance_length == pytest.approx(sum(gains) / len(gains))


@pytest.mark.parametrize(("kind", "arch"), [("dense", "dflash"), ("hybrid", "dflash2"), ("dense", "dspark")])
def test_an_overfitted_drafter_has_nearly_whole_blocks_accepted(tmp_path, own_answers, targets, kind, arch):
    cache, prompts = own_answers(kind)
    result = evaluated(overfit(tmp_path, cache, 120, arch=arch, l1=0), targets(kind), prompts)
    assert result.lossless and result.acceptance_length > 0.93 * (5 if arch == "dspark" else 4)


def test_the_config_for_qwen36_27b():
    rope = {
        "rope_theta": 10000000,
        "rope_type": "default",
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    }
    target = {"hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 24, "num_key_value_heads": 4}
    target |= {"head_dim": 256, "vocab_size": 248320, "num_hidden_layers": 64, "rope_parameters": rope}
    choices = {"arch": "dflash", "taps": (1, 16, 31, 46, 61), "mask_token": 248070, "block_size": 16}
    config = DrafterConfig.for_target(target | {"partial_rotary_factor": 0.25}, sliding=(False,) * 5, **choices)
    written = config.to_json()
    assert (written["num_attention_heads"], written["num_key_value_heads"], written["head_dim"]) == (32, 8, 128)
    assert written["rope_parameters"] == {"rope_type": "default", "rope_theta": written["rope_theta"]}
    assert written["rope_theta"] == 1e7 and written["model_type"] == "qwen3" and "partial" not in json.dumps(written)
    assert written["dflash_config"] == {
        "block_size": 16,
        "mask_token_id": 248070,
        "target_layer_ids": [1, 16, 31, 46, 61],
    }
    for arch in ("dflash", "dflash2", "dspark"):
        assert DrafterConfig.from_json(replace(config, arch=arch).to_json()) == replace(config, arch=arch)


def test_the_export_is_bf16_with_a_card_and_commands(tmp_path, run, target):
    result = dflash("export", run, "--out", tmp_path / "served")
    assert all(
        t.dtype == torch.bfloat16 for t in safetensors.torch.load_file(tmp_path / "served/model.safetensors").values()
    )
    card = (tmp_path / "served" / "README.md").read_text()
    for command in ('"num_speculative_tokens": 3', "--speculative-num-draft-tokens 4", "--spec-draft-n-max 3"):
        assert command in result.stdout and command in card
    assert str(target) in card and "`optimizer` | muon" in card and "held-out samples is **1." in card


def test_an_export_never_overwrites_other_files(tmp_path, run, target):
    before = files_of(copy := shutil.copytree(target, tmp_path / "target"))
    assert "holds something other" in dflash("export", run, "--out", copy).stderr and files_of(copy) == before
    assert "no intact checkpoint" in dflash("export", tmp_path, "--out", tmp_path / "new").stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 1, "layer_types": None}, "no such tensor"),
        ({"draft_vocab_size": 100}, "draft_vocab_size"),
    ],
)
def test_a_drafter_that_would_load_wrongly_is_refused(tmp_path, run, change, message):
    folder = shutil.copytree(run / "drafter", tmp_path / "drafter")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(UserError, match=message):
        SavedDrafter.open(folder)
