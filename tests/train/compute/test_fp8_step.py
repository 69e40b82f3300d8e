"""Whole steps in float8, which the CPU can do too, slowly."""

import statistics
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import flex_attention as flex

from dflash_pipeline.common.workers import fp8
from support.trainers import errors_against, fix_candidates, make_trainer, step_gradients

MARGIN = 1.2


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


@pytest.mark.parametrize(
    ("arch", "median", "worst"), [("dflash", 0.106, 0.170), ("dspark", 0.100, 0.205), ("dflash2", 0.145, 0.248)]
)
def test_the_warmed_path_is_close_to_float32_and_never_compiles_again(cache, monkeypatch, arch, median, worst):
    """The figures are the relative errors that were measured, over the parameters' gradients."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    torch.compiler.reset()
    plain = make_trainer(cache, arch=arch)
    trainer = make_trainer(cache, "aot_eager", arch=arch, precision="fp8")
    fix_candidates(plain)
    fix_candidates(trainer)
    expected = step_gradients(plain)
    with trainer.compiler.warmed(trainer.warm_up):
        found = step_gradients(trainer)
        assert trainer.validate().loss > 0
    errors = errors_against(expected, found)
    assert 0 < errors.pop("loss") < 0.003
    assert statistics.median(errors.values()) < MARGIN * median, errors
    assert max(errors.values()) < MARGIN * worst, errors
