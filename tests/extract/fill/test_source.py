"""What a cache takes from the target besides features."""

import numpy as np
import pytest
import torch

from dflash_pipeline.api import FeatureCache
from support.commands import extract_to
from support.targets import load_target, solo_features


@pytest.mark.parametrize("sample", [0, 30], ids=["held out", "for training"])
def test_top_k_is_the_targets_before_each_supervised_token(cache, target, sample):
    opened = FeatureCache.open(cache)
    entries = np.empty((opened.index.lengths[sample], opened.shard_of(sample).entry_bytes), np.uint8)
    opened.read_entries(sample, entries)
    found = opened.manifest.entry_format.top(torch.from_numpy(entries))

    _, logits = solo_features(load_target(target), opened[sample].input_ids, [1])
    next_is_supervised = opened[sample].loss_mask.roll(-1)
    expected = logits[next_is_supervised].log_softmax(1).topk(opened.manifest.top_k)
    assert found.ids[next_is_supervised].equal(expected.indices)
    torch.testing.assert_close(found.logprobs[next_is_supervised], expected.values, atol=5e-3, rtol=0)


@pytest.mark.parametrize(("kind", "tied"), [("llama", True), ("hybrid", False)])
def test_the_embedding_and_head_are_kept(tmp_path, targets, data, kind, tied):
    extract_to(tmp_path, targets(kind), data, limit=5)
    frozen = FeatureCache.open(tmp_path).frozen_weights()
    model = load_target(targets(kind))
    assert (frozen.head is frozen.embedding) == tied
    assert frozen.embedding.float().equal(model.get_input_embeddings().weight)
    assert frozen.head.float().equal(model.lm_head.weight)
