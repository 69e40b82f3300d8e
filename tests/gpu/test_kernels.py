"""Each piece of arithmetic that has a form of its own on a GPU, against its plain twin."""

import pytest
import torch

from dflash_pipeline.common.cache.codecs import CODECS, FeatureShape
from dflash_pipeline.common.cache.encoding import BandEncoding
from dflash_pipeline.common.workers import fp8
from dflash_pipeline.common.workers.compiler import Compiler
from dflash_pipeline.extract.fill.calibration import calibrate
from dflash_pipeline.train.compute import newton_schulz, walks
from dflash_pipeline.train.compute.attention import visibility
from dflash_pipeline.train.compute.head import Head, Pulls
from dflash_pipeline.train.compute.newton_schulz import normalised, orthogonalize
from dflash_pipeline.train.compute.optimizer import Optimizer, OptimizerRecipe
from dflash_pipeline.train.model.config import Reach
from support.results import relative_error

pytestmark = pytest.mark.gpu
VOCABULARY = 49152
SLOTS = 960


def test_the_compiled_sparse_and_fp8_head_agree_with_float32():
    torch.manual_seed(0)
    weight = (0.1 * torch.randn(VOCABULARY, 256) + 0.3).cuda()
    hidden = 2 * torch.randn(SLOTS, 256, device="cuda")
    exact_logits = hidden @ weight.T
    logits = exact_logits - torch.arange(1, VOCABULARY + 1, device="cuda").log()
    ids = torch.cat([torch.randint(VOCABULARY, (SLOTS, 1), device="cuda"), logits.topk(8).indices], 1)
    logits = logits.log_softmax(1).bfloat16()
    pulls = Pulls(logits, logits.float().logsumexp(1), ids, torch.rand(SLOTS, 9, device="cuda").softmax(1))

    fast = Head(weight.bfloat16(), Compiler("inductor"), sparse=True, use_fp8=True)
    expected = Head(weight, Compiler(None), sparse=True).hidden_gradient(pulls._replace(logits=logits.float()))
    assert relative_error(fast.hidden_gradient(pulls), expected) < 0.02

    def centred(values):
        return values - values.mean(1, keepdim=True)

    assert relative_error(centred(fast.logits(hidden.bfloat16()).float()), centred(exact_logits)) < 0.05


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
    shape = FeatureShape(taps=2, hidden=160)
    features = (torch.randn(2000, shape.width) @ torch.randn(shape.width, shape.width)).bfloat16()
    calibration = calibrate([features.cuda()], CODECS[name], shape, seed=0)
    on_gpu = BandEncoding(CODECS[name], shape, calibration, torch.device("cuda"))
    on_cpu = BandEncoding(CODECS[name], shape, calibration, torch.device("cpu"))
    encoded = on_gpu.encode(features.cuda())
    decoded = on_gpu.decode(encoded).cpu()
    assert relative_error(decoded, on_cpu.decode(encoded.cpu())) < 1e-3
    error_on_cpu = relative_error(on_cpu.decode(on_cpu.encode(features)), features)
    assert relative_error(decoded, features) == pytest.approx(error_on_cpu, rel=0.02)


@pytest.mark.parametrize("shape", [(5120, 17408), (17408, 5120), (4096, 5120)], ids=str)
def test_newton_schulz_in_float16_agrees_with_float32_at_the_real_widths(shape):
    torch.manual_seed(0)
    matrix = torch.randn(shape, device="cuda") / torch.arange(1, shape[1] + 1, device="cuda").sqrt()
    assert relative_error(orthogonalize(normalised(matrix).half()).float(), orthogonalize(normalised(matrix))) < 0.01


@pytest.mark.parametrize("power", [0, 1, 2, 30], ids=["flat", "falling", "steep", "of rank 1"])
@pytest.mark.parametrize("shape", [(4104, 12288), (12288, 4104), (4104, 4104)], ids=str)
def test_halved_products_err_about_as_little_as_whole_ones(monkeypatch, shape, power):
    """No tile divides the short side, and the singular vectors mix all channels."""
    torch.manual_seed(0)
    left, right = (torch.randn(side, min(shape), device="cuda") for side in shape)
    matrix = (left * torch.arange(1.0, min(shape) + 1, device="cuda") ** -power) @ right.T
    exact = orthogonalize(normalised(matrix))
    halved = relative_error(orthogonalize(normalised(matrix).half()).float(), exact)
    monkeypatch.setattr(newton_schulz, "is_hopper", lambda _: False)
    whole = relative_error(orthogonalize(normalised(matrix).half()).float(), exact)
    print(f"{shape}, power {power}: halved {halved:.4f}, whole {whole:.4f}")
    assert halved < 1.5 * whole  # up to 1.3 was measured


@pytest.mark.parametrize(
    ("heads", "key_heads", "block_size", "reach"),
    [
        (8, 2, 16, Reach(None, False)),
        (10, 2, 6, Reach(None, True)),
        (3, 3, 8, Reach(200, False)),
        (4, 1, 16, Reach(5, True)),
    ],
    ids=str,
)
def test_our_attention_kernels_agree_with_sdpa_in_float32_and_with_themselves(heads, key_heads, block_size, reach):
    """On three samples, blocks of padding and keys that nothing reads."""
    device = torch.device("cuda")
    if not walks.has_kernels(device, walks.HEAD_SIZE):
        pytest.skip("This card uses flex_attention.")
    torch.manual_seed(0)
    context = 1536
    anchors = torch.cat([torch.randint(1300, (110,)).sort().values, torch.zeros(18).long()]).to(device)
    seen = visibility(anchors // 550 * 550, anchors, context, block_size, reach)
    slots = len(anchors) * block_size
    shapes = [(slots, heads), (context + slots, key_heads), (context + slots, key_heads), (slots, heads)]
    *inputs, slope = (torch.randn(*shape, walks.HEAD_SIZE, device=device).bfloat16() for shape in shapes)
    inputs[0] *= 3  # some weights stand out

    def output_and_gradients(attend, dtype):
        own = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        out = attend(*own)
        return [out.detach(), *torch.autograd.grad(out, own, slope.to(dtype))]

    expected = output_and_gradients(seen.attend, torch.float32)
    attend = Compiler("inductor")(walks.in_walks(seen, context).attend)
    found = output_and_gradients(attend, torch.bfloat16)
    errors = [relative_error(ours.float(), theirs) for ours, theirs in zip(found, expected)]
    print(errors)
    assert max(errors) < 0.006  # rounding the results to bf16 alone gives 0.0017
    assert all(first.equal(second) for first, second in zip(found, output_and_gradients(attend, torch.bfloat16)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("scale", [1e-7, 1e3])
def test_muon_on_a_gpu_moves_as_on_the_cpu(dtype, scale):
    torch.manual_seed(0)
    recipe = OptimizerRecipe(muon=True, weight_decay=0.1, momentum=0.9)
    plain, fused = (Optimizer({"fc.weight": torch.zeros(75, 210, device=one)}, recipe) for one in ("cpu", "cuda"))
    for gradient in (torch.zeros(75, 210), torch.randn(75, 210), torch.randn(210, 75).T):
        fused.update({"fc.weight": gradient.to("cuda", dtype)}, 0.01, scale)
        plain.update({"fc.weight": gradient.to(dtype)}, 0.01, scale)
    for key, bound in (("momentum/fc.weight", 1e-6), ("weight/fc.weight", 0.005)):
        assert relative_error(fused.tensors()[key].cpu(), plain.tensors()[key]) < bound
