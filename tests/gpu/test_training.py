import statistics

import pytest
import torch

from dflash_pipeline.api import EvalSettings, doctor, evaluate
from dflash_pipeline.common.workers.devices import is_hopper
from dflash_pipeline.train.compute.shortlist import Shortlister
from support.chats import read_rows
from support.commands import train_to
from support.results import assert_same_weights
from support.trainers import errors_against, fix_candidates, make_trainer, step_gradients

pytestmark = pytest.mark.gpu
PACKS = {"pack_tokens": 512, "anchors": 64, "block_size": 8}


@pytest.mark.parametrize(
    ("options", "loss_bound", "median_bound", "worst_bound"),
    [  # The comments have the relative errors that were measured on an H200.
        ({"sliding_window": 20, "feature_loss": 0}, 2e-4, 0.013, 0.022),  # under 1e-5, 0.0088, 0.015
        ({"arch": "dflash2", "feature_loss": 0}, 2e-4, 0.026, 0.085),  # 5e-5, 0.018, 0.060
        ({"arch": "dspark", "feature_loss": 0}, 2e-4, 0.014, 0.024),  # 1e-5, 0.0093, 0.016
        ({"precision": "fp8", "feature_loss": 0}, 2e-3, 0.14, 0.21),  # 5e-4, 0.11, 0.16
        ({"sliding_window": 20}, 2e-4, 0.017, 0.023),  # 2e-5, 0.011, 0.0225
    ],
    ids=str,
)
def test_a_steps_loss_and_gradients_match_sdpa_in_float32(cache, options, loss_bound, median_bound, worst_bound):
    options = options | {"head_gradient": "sparse"}
    plain = make_trainer(cache, **PACKS | options | {"precision": "bf16"})
    trainer = make_trainer(cache, device="cuda:0", **PACKS | options)
    fix_candidates(plain)
    fix_candidates(trainer)
    expected = step_gradients(plain)
    with trainer.compiler.warmed(trainer.warm_up):
        errors = errors_against(expected, step_gradients(trainer))
    loss_error = errors.pop("loss")
    median = statistics.median(errors.values())
    worst = max(errors.values())
    print(f"{options}: loss error {loss_error:.5f}; gradient errors: median {median:.4f}, worst {worst:.4f}")
    assert loss_error < loss_bound and median < median_bound and worst < worst_bound, errors


@pytest.mark.parametrize("most_slots", [512, 320], ids=["one list", "two lists"])
@pytest.mark.parametrize(("precision", "bound"), [("bf16", 0.06), ("fp8", 0.15)])
def test_the_sampled_head_is_as_close_to_the_exact_one_as_on_the_cpu(cache, monkeypatch, precision, bound, most_slots):
    monkeypatch.setattr(Shortlister, "most_slots", lambda *_: most_slots)  # a pack has 512
    gradients = []
    for head_gradient in ("exact", "sampled"):
        trainer = make_trainer(cache, device="cuda:0", head_gradient=head_gradient, precision=precision, **PACKS)
        with trainer.compiler.warmed(trainer.warm_up):
            gradients.append(step_gradients(trainer))
    errors = errors_against(*gradients)
    assert errors.pop("loss") < 1e-3 and max(errors.values()) < bound, errors


def test_200_ragged_steps_never_recompile_and_memory_is_flat(tmp_path, caches, target, data):
    """A recompile after the warm-up would raise. Two codecs, validation and saving are all in the mix."""
    train_to(tmp_path, [caches("q8"), caches("q2")], devices="0", steps=200, save_every=20, **PACKS)
    steps = read_rows(tmp_path / "metrics.jsonl")
    assert steps[-1]["loss"] < steps[0]["loss"] and len({step["padding"] for step in steps}) > 10
    assert steps[-1]["gpu_memory"] <= 1.01 * steps[0]["gpu_memory"]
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


def test_the_doctor_passes():
    diagnosis = doctor(devices="0")
    assert diagnosis.ok and "compiled flex_attention works" in diagnosis.devices["cuda:0"]
    assert ("our own attention works" in diagnosis.devices["cuda:0"]) == is_hopper(torch.device("cuda:0"))
