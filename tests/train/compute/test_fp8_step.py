"""Whole steps in float8, which the CPU can do too, slowly."""

import statistics
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import flex_attention as flex

from dflash_pipeline.common.workers import fp8
from dflash_pipeline.train.model.architectures import CONFIGS
from support.trainers import errors_against, fix_candidates, make_trainer, step_gradients

MARGIN = 1.2
STEPS = range(5)


def test_weights_cast_once_a_step_give_what_casting_for_each_pack_does(cache, monkeypatch):
    def second_step():
        trainer = make_trainer(cache, precision="fp8")
        first = step_gradients(trainer)
        trainer.update(trainer.parallel.collect(), weight=1, lr=0.05)
        second = step_gradients(trainer)
        assert first["loss"] != second["loss"]
        return second

    held = second_step()
    monkeypatch.setattr(fp8, "weights_held", lambda _: nullcontext())
    assert all(gradient.equal(held[name]) for name, gradient in second_step().items())


def plain_and_fp8_trainers(cache, arch, backend=None, **options):
    options |= {"arch": arch, "head_gradient": "sparse"}  # test_shortlist.py has the sampled head in float8
    if arch == "lilicorr":  # in a short block of one slot, parts of it have no gradient to compare
        options["block_size"] = 8
    plain = make_trainer(cache, **options)
    trainer = make_trainer(cache, backend, precision="fp8", **options)
    fix_candidates(plain)
    fix_candidates(trainer)
    return plain, trainer


@pytest.mark.parametrize("arch", CONFIGS)
def test_rounding_is_all_that_sets_it_apart_from_float32(cache, monkeypatch, arch):
    """The scales, transposes and held weights stay, and a fault in them has no noise to hide in."""

    def unrounded_layouts(x, scale, _dtype):
        return x / scale, x.T / scale

    def unrounded_product(a, b, scale_a, scale_b, **_):
        return (a * scale_a) @ (b * scale_b)

    monkeypatch.setattr(fp8, "_both_layouts", unrounded_layouts)
    monkeypatch.setattr(torch, "_scaled_mm", unrounded_product)
    plain, trainer = plain_and_fp8_trainers(cache, arch)
    errors = errors_against(step_gradients(plain), step_gradients(trainer))
    assert 0 < max(errors.values()) < 1e-3, errors


@pytest.mark.parametrize(
    ("arch", "feature_loss", "loss_limit", "median", "worst"),
    [
        ("dflash", 0, 0.003, 0.112, 0.142),
        ("dflash", None, 0.003, 0.125, 0.185),
        ("dspark", 0, 0.008, 0.097, 0.170),
        ("dflash2", 0, 0.003, 0.220, 0.338),
    ],
)
def test_the_warmed_path_is_close_to_float32_and_never_compiles_again(
    cache, monkeypatch, arch, feature_loss, loss_limit, median, worst
):
    """`median` and `worst` are relative errors over the parameters' gradients, as measured on average over five seeds.

    Rounding is chaotic: compiling the same step can move its worst error from 0.27 to 0.20. So each
    parameter's error is its mean over several steps, for which no seed was more than 11% above these figures.
    """
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    torch.compiler.reset()
    plain, trainer = plain_and_fp8_trainers(cache, arch, "aot_eager", feature_loss=feature_loss)
    expected = [step_gradients(plain, step) for step in STEPS]
    with trainer.compiler.warmed(trainer.warm_up):
        found = [step_gradients(trainer, step) for step in STEPS]
        assert trainer.validate().loss > 0
    by_step = list(map(errors_against, expected, found))
    errors = {name: statistics.mean(step[name] for step in by_step) for name in by_step[0]}
    assert 0 < errors.pop("loss") < loss_limit
    assert statistics.median(errors.values()) < MARGIN * median, errors
    assert max(errors.values()) < MARGIN * worst, errors
