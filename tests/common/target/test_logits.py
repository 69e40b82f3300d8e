import pytest
import torch

from dflash_pipeline.common.target.logits import top_tokens


@pytest.mark.parametrize(("vocabulary", "k"), [(4096, 1), (4096, 16), (512, 32), (1001, 5)])
def test_top_tokens_equal_a_plain_search(vocabulary, k):
    logits = 5 * torch.randn(30, vocabulary, generator=torch.Generator().manual_seed(0))
    found = top_tokens(logits, k)
    expected = logits.topk(k)
    assert found.logits.equal(expected.values)
    assert found.ids.equal(expected.indices)
    torch.testing.assert_close(found.normaliser, logits.logsumexp(1))
