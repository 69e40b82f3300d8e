"""What each slot may see."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask

from dflash_pipeline.api import UserError
from dflash_pipeline.train.compute import walks
from dflash_pipeline.train.compute.attention import TILE, in_tiles, visibility
from dflash_pipeline.train.model.config import Reach
from support.properties import quick


@dataclass
class Case:
    starts: list[int]
    anchors: list[int]
    context: int
    block_size: int
    reach: Reach

    def visibility(self):
        return visibility(
            torch.tensor(self.starts), torch.tensor(self.anchors), self.context, self.block_size, self.reach
        )


@st.composite
def cases(draw, contexts, blocks, block_sizes):
    context = draw(contexts)
    count = draw(blocks)
    sample_starts = {0} | draw(st.sets(st.integers(0, context - 1), max_size=4))
    anchors = sorted(draw(st.lists(st.integers(0, context - 1), min_size=count, max_size=count)))
    starts = [max(start for start in sample_starts if start <= anchor) for anchor in anchors]
    reach = Reach(draw(st.none() | st.integers(2, context)), draw(st.booleans()))
    return Case(starts, anchors, context, draw(block_sizes), reach)


def keys_written_out(case, block, slot):
    window = case.reach.window or 10**9
    position = case.anchors[block] + slot
    context = [key for key in range(case.starts[block], case.anchors[block]) if position - key < window]
    slots = [other for other in range(case.block_size) if abs(slot - other) < window]
    if case.reach.causal:
        slots = [other for other in slots if other <= slot]
    return context + [case.context + block * case.block_size + other for other in slots]


@quick
@given(cases(st.integers(2, 80), st.integers(1, 5), st.integers(2, 9)))
def test_the_rule_is_the_one_written_out(case):
    slots = len(case.anchors) * case.block_size
    allowed = case.visibility().allows(torch.arange(slots)[:, None], torch.arange(case.context + slots))
    for query in range(slots):
        assert allowed[query].nonzero()[:, 0].tolist() == keys_written_out(case, *divmod(query, case.block_size))


@quick
@given(cases(st.sampled_from([TILE, 4 * TILE, 7 * TILE]), st.just(64), st.sampled_from([2, 6, 16])))
def test_the_tiles_are_those_of_the_dense_grid(case):
    ours = in_tiles(case.visibility(), case.context).tiles
    slots = len(case.anchors) * case.block_size
    theirs = create_block_mask(ours.mask_mod, None, None, slots, case.context + slots, "cpu")
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices", "q_indices"):
        assert getattr(ours, name).equal(getattr(theirs, name)), name


@quick
@given(cases(st.sampled_from([TILE, 4 * TILE, 7 * TILE]), st.just(64), st.sampled_from([2, 6, 16])), st.booleans())
def test_each_walk_meets_every_tile_that_counts_once_and_skips_the_rule_only_in_whole_ones(case, is_shuffled):
    if is_shuffled:  # then the whole tiles of a key need not lie together
        case.starts[:16] = case.starts[48:]
        case.anchors[:16] = case.anchors[48:]
    seen = case.visibility()
    slots = len(case.anchors) * case.block_size
    allowed = seen.allows(torch.arange(slots)[:, None], torch.arange(case.context + slots))
    squares = allowed.unflatten(1, (-1, walks.TILE)).unflatten(0, (-1, walks.TILE)).transpose(1, 2).flatten(2)
    found = walks.in_walks(seen, case.context)
    for table, grid in ((found.of_queries, squares), (found.of_keys, squares.transpose(0, 1))):
        assert sorted(table[:, walks.OWN_TILE].tolist()) == list(range(len(grid)))
        lengths = []
        for walk in table.tolist():
            own = grid[walk[walks.OWN_TILE]]
            whole = list(range(walk[walks.WHOLE_FROM], walk[walks.WHOLE_TO]))
            met = whole + walk[walks.PARTIALS :][: walk[walks.PARTIAL_COUNT]]
            assert own[whole].all()
            assert sorted(met) == own.any(1).nonzero()[:, 0].tolist()
            lengths.append(len(met))
        assert lengths == sorted(lengths, reverse=True)


def test_flex_attention_never_runs_uncompiled():
    case = Case([0] * 8, list(range(8)), TILE, 16, Reach(None, False))
    keys = torch.zeros(2 * TILE, 2, 16)
    with pytest.raises(UserError, match="uncompiled"):
        in_tiles(case.visibility(), TILE).attend(keys[:TILE], keys, keys)
