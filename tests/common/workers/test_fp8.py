"""Products in float8, which the CPU can do too, slowly."""

import copy

import pytest
import torch

from dflash_pipeline.common.workers import fp8
from support.results import relative_error


def output_and_gradients(linear, x, slope):
    x = x.clone().requires_grad_()
    out = linear(x)
    return out.detach(), *torch.autograd.grad(out, (x, linear.weight), slope)


def test_a_linear_agrees_with_torchaos_and_to_rounding_with_float32():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(0)
    plain = torch.nn.Linear(96, 48, bias=False)
    x = 30 * torch.randn(4, 16, 96)
    slope = 1e-5 * torch.randn(4, 16, 48)
    torchaos = convert_to_float8_training(copy.deepcopy(plain), config=Float8LinearConfig(emulate=True))
    results = [output_and_gradients(linear, x, slope) for linear in (fp8.Linear(plain.weight), torchaos, plain)]
    for ours, theirs, exact in zip(*results):
        assert relative_error(ours, theirs) < 1e-4
        assert 0.01 < relative_error(ours, exact) < 0.08


def results_with(value):
    x = torch.zeros(16, 32)
    x[3, 5] = value
    out, _, weight_gradient = output_and_gradients(fp8.Linear(torch.nn.Parameter(torch.ones(32, 32))), x, x)
    return out, weight_gradient


def test_zeros_stay_zeros():
    assert not any(result.any() for result in results_with(0.0))


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_what_is_not_finite_is_not_hidden(value):
    assert not any(result.isfinite().all() for result in results_with(value))


def test_a_projection_with_a_bias_keeps_it():
    layer = torch.nn.ModuleDict({"up_proj": torch.nn.Linear(32, 32), "down_proj": torch.nn.Linear(32, 32, bias=False)})
    names = [name for name, _ in layer.named_parameters()]
    fp8.convert_projections(layer)
    assert [name for name, _ in layer.named_parameters()] == names
    assert isinstance(layer["down_proj"], fp8.Linear)
