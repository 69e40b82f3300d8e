import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash_pipeline.train.data.blocks import draw_blocks
from support.properties import quick

SAMPLE_MASKS = st.lists(st.booleans(), max_size=20).map(lambda rest: [False, *rest])


@quick
@given(st.lists(SAMPLE_MASKS, min_size=1, max_size=5), st.integers(1, 30), st.integers(0, 99))
def test_a_block_stays_within_one_supervised_span_of_one_sample(masks, count, seed):
    mask = np.concatenate(masks)
    positions = np.concatenate([np.arange(len(sample)) for sample in masks])
    blocks = draw_blocks(mask, positions, count, [seed])
    assert len(set(blocks.anchors.tolist())) == min(count, (mask[:-1] & mask[1:]).sum())
    for anchor, start, following in zip(*(field.tolist() for field in blocks)):
        end = anchor + following + 1
        assert following > 0 and mask[anchor:end].all() and not mask[end : end + 1].any()
        assert positions[start:end].tolist() == list(range(end - start))


def test_anchors_are_drawn_evenly_from_the_supervised_positions():
    mask = np.array([0, 0, 1, 1, 1, 0, 1, 0, 1, 1, 1, 1], bool)
    anchors = [draw_blocks(mask, np.arange(12), 2, [seed]).anchors for seed in range(2000)]
    counts = np.bincount(np.concatenate(anchors))
    assert counts.nonzero()[0].tolist() == [2, 3, 8, 9, 10]
    assert counts[counts > 0] == pytest.approx(800, rel=0.1)
