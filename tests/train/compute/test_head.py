import pytest
import torch

from dflash_pipeline.common.workers.compiler import Compiler
from dflash_pipeline.train.compute.head import Head, Pulls
from support.results import relative_error

VOCABULARY = 49152
SLOTS = 300


@pytest.mark.parametrize(("spread", "bound"), [(0.0, 0.02), (1.0, 0.01), (2.0, 0.005)])
def test_the_sparse_gradient_is_close_for_flat_and_peaked_distributions(spread, bound):
    """When flat, it leaves out a noise of sqrt(e / vocabulary) against pulls of about 0.35: 2%."""
    torch.manual_seed(0)
    weight = torch.randn(VOCABULARY, 32) + 3
    noise = torch.randn(SLOTS, VOCABULARY)
    zipf = -torch.arange(1, VOCABULARY + 1).log()[torch.randperm(VOCABULARY)]
    logits = noise + spread * zipf
    ids = torch.cat([torch.randint(VOCABULARY, (SLOTS, 1)), logits.topk(8).indices], 1)
    pulls = Pulls(logits, logits.logsumexp(1), ids, torch.rand(SLOTS, 9).softmax(1) * torch.rand(SLOTS, 1))
    sparse = Head(weight, Compiler(None), sparse=True).hidden_gradient(pulls)
    exact = Head(weight, Compiler(None), sparse=False).hidden_gradient(pulls)
    assert 0 < relative_error(sparse, exact) < bound
