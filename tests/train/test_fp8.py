"""Products in float8, which the CPU can do too, slowly."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import flex_attention as flex

from dflash_pipeline.common.workers import fp8
from support import VOCABULARY, make_trainer, relative_error, step_gradients


def output_and_gradients(linear, x, gradient):
    out = linear(x := x.clone().requires_grad_())
    return out.detach(), *torch.autograd.grad(out, (x, linear.weight), gradient)


def test_a_linear_agrees_with_torchaos_and_to_rounding_with_float32():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(0)
    plain, inputs = torch.nn.Linear(96, 48, bias=False), (30 * torch.randn(4, 16, 96), 1e-5 * torch.randn(4, 16, 48))
    theirs = convert_to_float8_training(copy.deepcopy(plain), config=Float8LinearConfig(emulate=True))
    results = (output_and_gradients(linear, *inputs) for linear in (fp8.Linear(plain.weight), theirs, plain))
    for ours, torchaos, exact in zip(*results):
        assert relative_error(ours, torchaos) < 1e-4 and 0.01 < relative_error(ours, exact) < 0.08


@pytest.mark.parametrize("value", [0.0, torch.inf, torch.nan])
def test_zeros_stay_zeros_and_what_is_not_finite_is_not_hidden(value):
    x = torch.zeros(16, 32)
    x[3, 5] = value
    out, _, gradient = output_and_gradients(fp8.Linear(torch.nn.Parameter(torch.ones(32, 32))), x, x)
    for result in (out, gradient):
        assert not result.any() if value == 0 else not result.isfinite().all()


def test_weights_cast_once_a_step_give_what_casting_for_each_pack_does(cache, monkeypatch):
    def second_step():
        trainer = make_trainer(cache, precision="fp8")
        first = step_gradients(trainer)
        trainer.update(trainer.ranks.collect(), 1, 0.05)
        second = step_gradients(trainer)
        assert first["loss"] != second["loss"]
        return second

    held = second_step()
    monkeypatch.setattr(fp8, "weights_held", lambda _: nullcontext())
    assert all(gradient.equal(held[name]) for name, gradient in second_step().items())


@pytest.mark.parametrize(("arch", "bound"), [("dflash", 0.35), ("dspark", 0.35), ("dflash2", 0.5)])
def test_the_warmed_path_is_close_to_float32_and_never_compiles_again(cache, monkeypatch, arch, bound):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    torch.compiler.reset()
    plain, trainer = make_trainer(cache, arch=arch), make_trainer(cache, "aot_eager", arch=arch, precision="fp8")
    if arch == "dflash2":  # which tokens make the best 16 depends on rounding, so let the selector see all
        plain.step.loss.candidates = trainer.step.loss.candidates = VOCABULARY
    expected = step_gradients(plain)
    with trainer.compiler.warmed(trainer.warm_up):
        found = step_gradients(trainer)
        assert trainer.validate(lambda: None)["loss"] > 0
    errors = {name: relative_error(found[name], gradient) for name, gradient in expected.items()}
    assert 0 < errors["loss"] < 0.02 and max(errors.values()) < bound, errors
