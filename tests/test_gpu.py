"""The paths that only a GPU takes."""

import pytest
import torch

from dflash_pipeline.api import EvalSettings, FeatureCache, doctor, evaluate
from dflash_pipeline.common.cache.codecs import CODECS, FeatureShape
from dflash_pipeline.common.cache.encoding import BandEncoding
from dflash_pipeline.common.workers import fp8
from dflash_pipeline.common.workers.compiler import Compiler
from dflash_pipeline.extract.fill.calibration import calibrate
from dflash_pipeline.train.compute.head import Head
from support import (
    VOCABULARY,
    assert_same_weights,
    extract_to,
    load_target,
    make_trainer,
    read_rows,
    relative_error,
    solo_features,
    step_gradients,
    train_to,
)

pytestmark = pytest.mark.gpu
PACKS = {"pack_tokens": 512, "anchors": 64, "block_size": 8}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({"sliding_window": 20}, 0.06),
        ({"arch": "dflash2"}, 0.1),
        ({"arch": "dspark"}, 0.1),
        ({"precision": "fp8"}, 0.35),
    ],
    ids=str,
)
def test_flex_attentions_loss_and_gradients_match_sdpa_in_float32(cache, options, bound):
    plain = make_trainer(cache, **PACKS | options | {"precision": "bf16"})
    trainer = make_trainer(cache, device="cuda:0", **PACKS | options)
    if (
        options.get("arch") == "dflash2"
    ):  # which tokens make the best 16 depends on rounding, so let the selector see all
        plain.step.loss.candidates = trainer.step.loss.candidates = VOCABULARY
    expected = step_gradients(plain)
    with trainer.compiler.warmed(trainer.warm_up):
        found = step_gradients(trainer)
    errors = {name: relative_error(found[name], gradient) for name, gradient in expected.items()}
    print("loss error", errors["loss"], "largest gradient error", max(errors.values()))
    assert errors["loss"] < bound / 20 and max(errors.values()) < bound, errors


def test_200_ragged_steps_never_recompile_and_memory_is_flat(tmp_path, caches, target, data):
    """A recompile after the warm-up would raise. Two codecs, validation and saving are all in the mix."""
    train_to(tmp_path, [caches("q8"), caches("q2")], devices="0", steps=200, save_every=20, **PACKS)
    rows = read_rows(tmp_path / "metrics.jsonl")
    assert rows[-1]["loss"] < rows[0]["loss"] and len({row["padding"] for row in rows}) > 10
    assert rows[-1]["gpu_memory"] <= 1.01 * rows[0]["gpu_memory"]
    settings = EvalSettings(drafter=tmp_path, target=target, data=data, limit=3, max_new_tokens=20, devices="0")
    assert all(found.margin < 0.25 for found in evaluate(settings).drafters[0].divergences)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_sharding_and_resuming_agree_with_a_replica(tmp_path, caches, precision):
    options = PACKS | {"devices": "0", "warmup_steps": 1, "lr": 1e-4, "precision": precision}
    train_to(tmp_path / "replica", caches("pca"), steps=6, **options)
    for steps in (3, 6):
        torch.compiler.reset()
        train_to(tmp_path / "sharded", caches("pca"), steps=steps, fsdp=True, **options)
    assert_same_weights(tmp_path / "sharded", tmp_path / "replica", 2e-3)


@pytest.mark.parametrize("kind", ["dense", "hybrid", "moe"])
def test_extracted_features_agree_with_solo_passes_to_rounding(tmp_path, targets, data, kind):
    extract_to(tmp_path, targets(kind), data, devices="0", codec="q8", batch_tokens=200)
    cache, model = FeatureCache.open(tmp_path), load_target(targets(kind), "cuda")
    for sample in (cache[number] for number in range(0, len(cache), 6)):
        assert relative_error(sample.features, solo_features(model, sample.input_ids, cache.manifest.layers)[0]) < 0.04


def test_a_target_spread_over_devices_gives_the_same_features(target):
    from dflash_pipeline.extract.fill.joined import JoinedTarget

    second = "cuda:1" if torch.cuda.device_count() > 1 else "cpu"  # with one GPU, the later layers wait in host memory
    ids = torch.arange(40, device="cuda")
    whole, spread = (
        JoinedTarget.load(target, d, [1, 4], False)(ids, [15, 25]) for d in (["cuda:0"], ["cuda:0", second])
    )
    assert all(relative_error(a, b) < 0.01 for a, b in zip(spread, whole))


def test_the_compiled_sparse_and_fp8_head_agree_with_float32():
    torch.manual_seed(0)
    weight, hidden = (0.1 * torch.randn(49152, 256) + 0.3).cuda(), 2 * torch.randn(960, 256, device="cuda")
    logits = hidden @ weight.T - torch.arange(1, 49153, device="cuda").log()
    ids = torch.cat([torch.randint(49152, (960, 1), device="cuda"), logits.topk(8).indices], 1)
    logits, pulls = logits.log_softmax(1).bfloat16(), torch.rand(960, 9, device="cuda").softmax(1)
    rest, fast = (logits.float().logsumexp(1), ids, pulls), Head(weight.bfloat16(), Compiler("inductor"), True, True)
    expected = Head(weight, Compiler(None), sparse=True).hidden_gradient(logits.float(), *rest)
    assert relative_error(fast.hidden_gradient(logits, *rest), expected) < 0.02
    found, exact = fast.logits(hidden.bfloat16()).float(), hidden @ weight.T
    assert relative_error(*(x - x.mean(1, keepdim=True) for x in (found, exact))) < 0.05


@pytest.mark.parametrize("dtype", [fp8.VALUES, fp8.GRADIENTS], ids=str)
@pytest.mark.parametrize("shape", [(256, 384), (75, 208), (1, 16)], ids=str)
def test_the_gpu_casts_to_fp8_as_the_cpu_does(shape, dtype):
    x = (10 * torch.randn(shape)).bfloat16()
    x[0, 0] = torch.finfo(dtype).max / 4  # a scale that is a power of two leaves nothing to the division's rounding
    for ours, plain in zip(fp8.cast(x.cuda(), dtype), fp8.cast(x, dtype)):
        assert ours.values.is_contiguous() and ours.values.float().cpu().equal(plain.values.float())
        assert ours.scale.cpu().equal(plain.scale)


@pytest.mark.parametrize("name", ["q8", "q4", "q2", "pca"])
def test_the_gpu_decodes_as_the_cpu_does(name):
    features = (torch.randn(2000, 320) @ torch.randn(320, 320)).cuda().bfloat16()
    codec, shape = CODECS[name], FeatureShape(2, 160)
    calibration = calibrate([features], codec, shape, 0)
    on_gpu, on_cpu = (BandEncoding(codec, shape, calibration, torch.device(device)) for device in ("cuda", "cpu"))
    encoded = on_gpu.encode(features)
    assert relative_error(on_gpu.decode(encoded).cpu(), on_cpu.decode(encoded.cpu())) < 1e-3
    errors = [relative_error(c.decode(c.encode(x)), x) for c, x in ((on_gpu, features), (on_cpu, features.cpu()))]
    assert errors[0] == pytest.approx(errors[1], rel=0.02)


def test_the_doctor_passes():
    diagnosis = doctor(devices="0")
    assert diagnosis.ok and "compiled flex_attention works" in diagnosis.devices["cuda:0"]
