"""A target whose layers' matrices are in float8, against a plain one that rounds before each product."""

import weakref
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from dflash_pipeline.api import UserError
from dflash_pipeline.common.target import float8_modules
from dflash_pipeline.common.target.config import load_config
from dflash_pipeline.common.target.weights import plain_tensors
from dflash_pipeline.extract.cost.target_size import TargetSize
from dflash_pipeline.extract.fill.joined import JoinedTarget
from support.families import make_family
from support.results import relative_error
from support.targets import change_tensors, load_target, make_target, solo_features

TAPS = [0, 2]
IDS = torch.arange(40) * 7
LENGTHS = [15, 25]


@pytest.fixture(scope="module")
def folders(tmp_path_factory, targets):
    def folder_of(kind):
        if kind == "hybrid moe":
            make_family(folder := tmp_path_factory.mktemp("family"), "qwen3_5_moe")
            return folder
        if kind == "biases":
            return change_tensors(make_target(tmp_path_factory.mktemp(kind), attention_bias=True), fill_biases)
        return targets(kind)

    return folder_of


def fill_biases(tensors):
    for name, tensor in tensors.items():
        if name.endswith("bias"):
            tensor.normal_()


def in_float8(folder):
    return JoinedTarget.in_float8(str(folder), plain_tensors(str(folder), torch.device("cpu")), ["cpu"], TAPS, False)


def rounded(x, largest):
    scale = largest / 448
    return (x * scale.reciprocal()).to(torch.float8_e4m3fn).float() * scale


def rounding_twin(folder):
    model = load_target(folder)
    for name, module in model.model.layers.named_modules():
        if name.endswith(("_proj", "in_proj_qkv", "in_proj_z", ".experts")):
            for weight in module.parameters():
                if weight.dim() > 1:
                    weight.copy_(rounded(weight, weight.abs().max()))
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(lambda _, xs: rounded(xs[0], xs[0].abs().amax(-1, keepdim=True)))
    return model


def solo(model):
    return torch.cat([solo_features(model, sample, TAPS)[0] for sample in IDS.split(LENGTHS)])


def typical_error(found, expected):
    """Of a token. Now and then a number lies so near the middle of two in float8 that the twins round it apart."""
    return ((found - expected).norm(dim=1) / expected.norm(dim=1)).median()


@pytest.mark.parametrize("kind", ["dense", "llama", "biases", "hybrid", "moe", "hybrid moe"])
def test_it_computes_what_its_twin_does_and_on_request_what_the_checkpoint_does(folders, kind):
    folder = folders(kind)
    target = in_float8(folder)
    plain = solo(load_target(folder))
    assert typical_error(target(IDS, LENGTHS).features, solo(rounding_twin(folder))) < 1e-4
    with target.exact():
        assert relative_error(target(IDS, LENGTHS).features, plain) < 1e-5
    assert relative_error(target(IDS, LENGTHS).features, plain) > 0.01

    size = TargetSize.of(load_config(str(folder)))
    assert sum(one.numel() for one in target.model.buffers() if one.element_size() == 1) == size.held_in_float8
    assert sum(one.numel() for one in target.model.parameters()) == size.weights - size.held_in_float8
    assert size.held_in_float8 > 0.9 * (size.weights - size.frozen)


def test_a_token_is_rounded_alike_whatever_else_is_in_its_batch():
    x = torch.randn(4, 32)
    others = torch.tensor([[1e6], [0], [torch.nan]]) * torch.randn(3, 32)
    together = float8_modules.cast_rows(torch.cat([x, others]))
    values = together.values.float() * together.scales
    assert values[:4].equal(rounded(x, x.abs().amax(1, keepdim=True)))
    assert values[4].isfinite().all() and not values[5].any() and values[6].isnan().all()


@pytest.mark.parametrize(("kind", "products"), [("dense", [7]), ("hybrid", [6, 7])])
def test_a_layer_compiles_once_and_casts_each_of_its_four_inputs_once(targets, kind, products, monkeypatch):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")

    def counting(graph, inputs, options):
        with torch._inductor.config.patch(options):  # which refuses one that this torch does not know
            return counter(graph, inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counting))
    monkeypatch.setattr("dflash_pipeline.extract.fill.joined.WARMING_TOKENS", 20)
    eager = in_float8(targets(kind))
    expected = eager(IDS, LENGTHS).features
    compiled = JoinedTarget(eager.model, TAPS, True, eager.float8)

    def calls(name):
        return [sum(name in str(node.target) for node in graph.graph.nodes) for graph in counter.graphs]

    assert calls("_scaled_mm") == products
    assert calls("vector_norm") == [4] * len(products)
    with torch.compiler.set_stance("fail_on_recompile"):
        with compiled.exact():
            assert relative_error(compiled(IDS, LENGTHS).features, solo(load_target(targets(kind)))) < 1e-5
        assert typical_error(compiled(IDS, LENGTHS).features, expected) < 1e-4
        assert compiled(IDS[:2], [2]).features.isfinite().all()


def test_the_heads_statistics_stay_compiled_for_held_out_samples(target):
    """Uncompiled, they take six times the logits' memory."""
    is_compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    with in_float8(target).exact():
        assert is_compiled(torch.zeros(1)).item()


def test_loading_holds_one_matrix_at_a_time(target):
    class Watched:
        def __init__(self, stored):
            self.stored = stored
            self.get_shape = stored.get_shape

        def __getitem__(self, index):
            assert all(earlier() is None for earlier in matrices)
            matrix = self.stored[index].float()
            matrices.append(weakref.ref(matrix))
            return matrix

    matrices = []
    tensors = plain_tensors(str(target), torch.device("cpu"))
    watched = {name: Watched(tensor) for name, tensor in tensors.items() if name.endswith("_proj.weight")}
    JoinedTarget.in_float8(str(target), tensors | watched, ["cpu"], TAPS, False)
    assert len(matrices) == len(watched)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("self_attn.q_proj.weight", lambda tensor: tensor[:32].clone(), r"q_proj.weight .* is \[32, 64\]"),
        ("self_attn.q_proj.weight", None, "lacks 1 of its tensors"),
        ("mlp.experts.2.up_proj.weight", None, "Cannot load|its config implies"),
    ],
)
def test_a_damaged_checkpoint_is_refused_as_in_bf16(tmp_path, name, change, message):
    def damage(tensors):
        tensor = tensors.pop(f"model.layers.1.{name}")
        if change:
            tensors[f"model.layers.1.{name}"] = change(tensor)

    with pytest.raises(UserError, match=message):
        in_float8(change_tensors(make_target(tmp_path, "moe"), damage))
