import gc
from functools import partial

import pytest
import torch

from dflash_pipeline.api import FeatureCache
from dflash_pipeline.common.target.weights import plain_tensors
from dflash_pipeline.extract.fill.joined import JoinedTarget
from dflash_pipeline.extract.fill.prefixes import Forest
from support.commands import extract_to
from support.forests import FORKED, forked_samples
from support.results import relative_error
from support.targets import load_target, make_target, solo_features

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", ["dense", "hybrid", "moe"])
def test_extracted_features_agree_with_solo_passes_to_rounding(tmp_path, targets, data, kind):
    extract_to(tmp_path, targets(kind), data, devices="0", codec="q8", batch_tokens=200)
    cache = FeatureCache.open(tmp_path)
    model = load_target(targets(kind), "cuda")
    for number in range(0, len(cache), 6):
        expected, _ = solo_features(model, cache[number].input_ids, cache.manifest.layers)
        assert relative_error(cache[number].features, expected) < 0.04


@pytest.mark.parametrize("kind", ["dense", "hybrid", "moe"])
def test_fp8_errs_as_much_as_its_emulation_and_leaves_held_out_samples_exact(tmp_path, targets, data, kind):
    for name, devices in {"gpu": "0", "cpu": "cpu"}.items():
        extract_to(tmp_path / name, targets(kind), data, devices=devices, codec="bf16", precision="fp8", limit=20)
    cache = FeatureCache.open(tmp_path / "gpu")
    emulated = FeatureCache.open(tmp_path / "cpu")
    model = load_target(targets(kind), "cuda")

    def error(cache, samples):
        expected = [solo_features(model, cache[one].input_ids, cache.manifest.layers)[0] for one in samples]
        return relative_error(torch.cat([cache[one].features for one in samples]), torch.cat(expected))

    assert error(cache, cache.held_out_samples) < 0.04
    assert error(cache, cache.training_samples) == pytest.approx(error(emulated, cache.training_samples), rel=0.25)


def test_fp8_takes_half_the_memory_even_at_its_peak(tmp_path):
    folder = str(make_target(tmp_path, hidden_size=512, intermediate_size=4096, num_hidden_layers=48))

    def peak(load):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        target = load(["cuda:0"], [1, 4], compile=False)
        with target.exact():
            target(torch.arange(40).cuda(), [40])
        return torch.cuda.max_memory_allocated() - before

    in_bf16 = peak(partial(JoinedTarget.load, folder))
    assert peak(partial(JoinedTarget.in_float8, folder, plain_tensors(folder, torch.device("cuda:0")))) < 0.65 * in_bf16


def test_a_target_in_fp8_can_be_spread_over_two_gpus(target):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    tensors = plain_tensors(str(target), torch.device("cuda:0"))
    spread, whole = (
        JoinedTarget.in_float8(str(target), tensors, devices, [1, 4], compile=False)(torch.arange(40).cuda(), [15, 25])
        for devices in (["cuda:0", "cuda:1"], ["cuda:0"])
    )
    assert relative_error(spread.features, whole.features) < 0.01


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_samples_that_share_their_beginnings_agree_with_solo_passes(targets, kind):
    samples, shared = forked_samples(FORKED)
    states = JoinedTarget.load(str(targets(kind)), ["cuda:0"], [1, 4], compile=True).sharing(Forest.of(samples, shared))
    model = load_target(targets(kind), "cuda")
    found = states.features[states.rows].float().cpu().split([len(sample) for sample in samples])
    for features, sample, taken in zip(found, samples, shared):
        expected, _ = solo_features(model, torch.from_numpy(sample), [1, 4])
        assert relative_error(features[taken:], expected[taken:]) < 0.06


def test_a_target_spread_over_devices_gives_the_same_features(target):
    def states(devices):
        return JoinedTarget.load(str(target), devices, [1, 4], compile=False)(torch.arange(40).cuda(), [15, 25])

    second = "cuda:1" if torch.cuda.device_count() > 1 else "cpu"  # with one GPU, the later layers wait in host memory
    spread = states(["cuda:0", second])
    whole = states(["cuda:0"])
    assert relative_error(spread.features, whole.features) < 0.01
    assert relative_error(spread.final, whole.final) < 0.01


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_nan_in_one_sample_of_a_batch_costs_only_that_sample(tmp_path, targets, data, monkeypatch, kind):
    """The real kernels let it spread to the sample's neighbours."""
    options = {"codec": "bf16", "compile": False, "devices": "0"}
    extract_to(tmp_path / "clean", targets(kind), data, **options)
    clean = FeatureCache.open(tmp_path / "clean")
    bad = clean.training_samples[2]
    poisoned = clean[bad].input_ids.cuda()
    run = JoinedTarget.__call__

    def run_with_poison(target, input_ids, lengths):
        is_bad = torch.cat([torch.full_like(ids, ids.equal(poisoned)) for ids in input_ids.split(list(lengths))])
        embedding = target.model.get_input_embeddings()
        with embedding.register_forward_hook(lambda *call: call[-1].masked_fill(is_bad[:, None] == 1, torch.nan)):
            return run(target, input_ids, lengths)

    monkeypatch.setattr(JoinedTarget, "__call__", run_with_poison)
    assert extract_to(tmp_path / "cache", targets(kind), data, **options).set_aside == [bad]
    for number, (found, expected) in enumerate(zip(FeatureCache.open(tmp_path / "cache"), clean)):
        assert number == bad or relative_error(found.features, expected.features) < 0.04
