from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from dflash_pipeline.common.target.weights import load_model
from dflash_pipeline.extract.fill.joined import ATTENTION, JoinedTarget
from support.results import relative_error
from support.targets import load_target, solo_features


@pytest.mark.parametrize("kind", ["dense", "hybrid", "llama"])
def test_layers_compile_once_for_every_mixture_of_lengths(targets, kind, monkeypatch):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    packed = JoinedTarget(load_model(str(targets(kind)), ["cpu"], attn_implementation=ATTENTION), [1, 4], compile=True)
    plain, ids = load_target(targets(kind)), torch.arange(300)
    packed(ids[:50], [20, 30])
    assert counter.frame_count == (2 if kind == "hybrid" else 1)  # once for each kind of layer, not for each layer
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in ([64], [2, 100, 33, 5]):
            samples = ids[: sum(lengths)].split(lengths)
            expected = torch.cat([solo_features(plain, sample, [1, 4])[0] for sample in samples])
            assert relative_error(packed(torch.cat(samples), lengths)[0], expected) < 1e-4
