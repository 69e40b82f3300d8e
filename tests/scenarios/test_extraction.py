"""What a cache holds."""

import json
import shutil

import numpy as np
import pytest
import torch
import zarr

from dflash_pipeline.api import FeatureCache, UserError, inspect
from dflash_pipeline.extract.plan.choices import default_layers
from support.chats import chat, chats, read_rows, write_rows
from support.commands import dflash, extract_command, extract_to
from support.processes import two_nodes
from support.results import files_of
from support.targets import SMOLLM2, load_target, make_target, make_tokenizer, solo_features


def assert_equals_solo_passes(folder, target):
    cache, model = FeatureCache.open(folder), load_target(target)
    assert len(cache) == 60
    for sample in cache:
        expected, _ = solo_features(model, sample.input_ids, cache.manifest.layers)
        torch.testing.assert_close(sample.features, expected, rtol=2**-8, atol=1e-3)  # bf16's rounding


@pytest.mark.parametrize("kind", ["dense", "hybrid", "moe", "llama", "sliding"])
def test_features_equal_each_samples_solo_pass(tmp_path, targets, data, kind):
    extract_to(tmp_path, targets(kind), data, codec="bf16", layers="0,2,3,4")
    assert_equals_solo_passes(tmp_path, targets(kind))


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_five_workers_give_the_same_features(tmp_path, targets, data, kind):
    extract_to(tmp_path, targets(kind), data, codec="bf16", devices="cpu,cpu,cpu,cpu,cpu")
    assert_equals_solo_passes(tmp_path, targets(kind))


def test_top_k_is_the_targets_before_each_supervised_token(cache, target):
    opened, model = FeatureCache.open(cache), load_target(target)
    for number in (0, 30):
        rows = np.empty((opened.index.lengths[number], opened.shard_of(number).entry_bytes), np.uint8)
        opened.read_entries(number, rows)
        asking = opened[number].loss_mask.roll(-1)
        ids, logprobs = (part[asking] for part in opened.manifest.entry_format.top(torch.from_numpy(rows)))
        expected = solo_features(model, opened[number].input_ids, [1])[1].log_softmax(1)[asking].topk(32)
        assert ids.equal(expected.indices)
        torch.testing.assert_close(logprobs, expected.values, atol=5e-3, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_the_embedding_and_head_are_kept(tmp_path, targets, data, kind):
    extract_to(tmp_path, targets(kind), data, limit=5)
    frozen, model = FeatureCache.open(tmp_path).frozen_weights(), load_target(targets(kind))
    assert (frozen.head is frozen.embedding) == (kind == "llama")
    assert frozen.embedding.float().equal(model.get_input_embeddings().weight)
    assert frozen.head.float().equal(model.lm_head.weight)


def test_stock_zarr_reads_what_the_direct_reader_does(cache):
    group, opened = zarr.open_group(cache, mode="r"), FeatureCache.open(cache)
    assert sorted(group.array_keys()) == ["features", "index", "input_ids", "loss_mask", "validation"]
    assert np.array_equal(group["input_ids"][:], torch.cat([sample.input_ids for sample in opened]))
    assert np.array_equal(group["loss_mask"][:], torch.cat([sample.loss_mask for sample in opened]))
    for number, (length, shard, offset, _, _) in enumerate(group["index"][:]):
        array = group[opened.shard_of(number).array]
        first, ours = shard * array.shards[0] + offset, np.empty((length, array.shape[1]), np.uint8)
        opened.read_entries(number, ours)
        assert np.array_equal(array[first : first + length], ours)


def test_validation_is_exact_chosen_by_content_and_capped(tmp_path, caches, target, data):
    def held_out(folder):
        cache = FeatureCache.open(folder)
        return {tuple(cache[n].input_ids.tolist()): cache[n].features for n in range(cache.manifest.validation_samples)}

    exact, lossy = held_out(caches("bf16")), held_out(caches("q2"))
    assert len(exact) == 6 and all(lossy[ids].equal(features) for ids, features in exact.items())
    extract_to(tmp_path / "a", target, write_rows(tmp_path / "reversed.jsonl", read_rows(data)[::-1]), seed=5)
    assert held_out(tmp_path / "a").keys() == exact.keys()
    extract_to(tmp_path / "b", target, data, val_tokens=100)
    assert 0 < sum(map(len, held_out(tmp_path / "b"))) <= 100


def test_answers_to_one_prompt_are_held_out_together(tmp_path, target):
    rows = [chat(f"question {n % 10}", f"answer {n}") for n in range(40)]
    extract_to(tmp_path / "cache", target, write_rows(tmp_path / "rows.jsonl", rows), val_fraction=0.2)
    cache = FeatureCache.open(tmp_path / "cache")
    assert cache.manifest.validation_samples == 8 and len(set((cache.index.lines[:8] - 1) % 10)) == 2


@pytest.mark.parametrize(("depth", "layers"), [(36, [1, 9, 17, 25, 33]), (64, [1, 16, 31, 46, 61]), (2, [0])])
def test_default_taps(depth, layers):
    assert default_layers(depth) == layers


@pytest.mark.parametrize("layers", ["1,5", "2,1", "1,1", "-1", "one"])
def test_bad_taps_are_refused(tmp_path, target, data, layers):
    with pytest.raises(UserError, match="layers"):
        extract_to(tmp_path, target, data, layers=layers)


def test_the_mask_token_is_an_embedding_row_that_text_cannot_use(tmp_path, cache, data):
    tokenizer = make_tokenizer()
    assert FeatureCache.open(cache).manifest.mask_token == len(tokenizer)
    tight = make_target(tmp_path / "target", vocab_size=len(tokenizer))
    extract_to(tmp_path / "cache", tight, data, limit=5)
    assert tokenizer.decode(FeatureCache.open(tmp_path / "cache").manifest.mask_token) == "</tool_response>"


def test_a_finished_cache_is_left_alone_wherever_its_inputs_move(tmp_path, cache, target, data):
    shutil.copytree(cache, tmp_path / "cache")
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*") if path.is_file()}
    moved = shutil.copytree(target, tmp_path / "target"), shutil.copy(data, tmp_path / "moved.jsonl")
    assert extract_to(tmp_path / "cache", *moved).complete
    assert before == {path: path.stat().st_mtime_ns for path in before}


def test_changes_are_refused_by_name(tmp_path, cache, target, data):
    copy = shutil.copytree(cache, tmp_path / "cache")
    (tmp_path / "other.jinja").write_text(SMOLLM2)
    changes = {
        "target": (make_target(tmp_path / "other", seed=1), data, {}),
        "data": (target, write_rows(tmp_path / "other.jsonl", chats(60, seed=1)), {}),
        "template": (target, data, {"chat_template": tmp_path / "other.jinja"}),
        "codec": (target, data, {"codec": "q4"}),
        "layers": (target, data, {"layers": "1,2"}),
        "max-length": (target, data, {"max_length": 100}),
    }
    for name, (model, rows, options) in changes.items():
        with pytest.raises(UserError, match=f"changed:\n  {name}: was [^\n]*\nRestore"):
            extract_to(copy, model, rows, **options)
    assert files_of(copy) == files_of(cache)


def test_a_folder_of_other_files_is_not_taken_over(tmp_path, target, data):
    (tmp_path / "thesis.txt").write_text("years of work")
    with pytest.raises(UserError, match="holds other files"):
        extract_to(tmp_path, target, data)
    assert list(files_of(tmp_path)) == ["thesis.txt"]


def test_skip_continues_a_limit_and_like_lends_the_calibration(tmp_path, target, data):
    extract_to(tmp_path / "pilot", target, data, limit=50, codec="pca", layers="0,4")
    extract_to(tmp_path / "rest", target, data, skip=50, like=tmp_path / "pilot")
    pilot, rest = FeatureCache.open(tmp_path / "pilot"), FeatureCache.open(tmp_path / "rest")
    assert sorted([*pilot.index.lines, *rest.index.lines]) == list(range(1, 61))
    assert (rest.manifest.codec, rest.manifest.layers) == ("pca", [0, 4])
    assert rest.read("meta/calibration.safetensors") == pilot.read("meta/calibration.safetensors")
    with pytest.raises(UserError, match="another target"):
        extract_to(tmp_path / "odd", make_target(tmp_path / "other", seed=1), data, like=tmp_path / "pilot")


def test_taps_can_come_from_a_drafter(tmp_path, target, data):
    (tmp_path / "config.json").write_text(json.dumps({"dflash_config": {"target_layer_ids": [0, 4]}}))
    assert extract_to(tmp_path / "cache", target, data, layers_from=tmp_path, dry_run=True).layers == [0, 4]


def test_answers_that_the_target_did_not_write_are_noticed(tmp_path, cache, target, data):
    assert "dflash regenerate" in dflash("inspect", cache).stdout
    model, prompt = load_target(target), torch.tensor([[5, 6, 7]])
    ids = model.generate(prompt, max_new_tokens=20, do_sample=False)[0].tolist()
    own = write_rows(tmp_path / "own.jsonl", [{"input_ids": ids, "loss_mask": [0] * 3 + [1] * (len(ids) - 3)}])
    assert extract_to(tmp_path / "cache", target, own).agreement == 1
    assert "regenerate" not in dflash("inspect", tmp_path / "cache").stdout


def test_inspect_shows_a_samples_supervised_text(cache, data):
    (shown,) = inspect(cache, sample=20).shown
    answers = [m["content"] + "<|im_end|>" for m in read_rows(data)[shown.line - 1]["messages"][1::2]]
    assert [text for text, supervised in shown.spans if supervised] == answers
    assert f"⟦{answers[0]}⟧" in dflash("inspect", cache, "--sample", 20).stdout
    assert "samples 0 to 59" in dflash("inspect", cache, "--sample", 60).stderr


def test_two_machines_fill_one_cache(tmp_path, cache, target, data):
    two_nodes(*extract_command(tmp_path, target, data), "--devices", "cpu")
    assert files_of(tmp_path) == files_of(cache)
