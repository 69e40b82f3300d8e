"""What a block sees, what it is asked to predict, and the compiled path that does it on a GPU."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as flex

from dflash_pipeline.api import FeatureCache, UserError
from dflash_pipeline.common.cache.entries import tokens_of
from dflash_pipeline.train.compute.attention import attend, block_mask, visibility
from dflash_pipeline.train.data.order import Packing, best_fit
from dflash_pipeline.train.data.pack import draw_blocks
from support import make_trainer, relative_error, step_gradients

RULES = [(None, False), (40, True), (40, False), (3, False)]


def random_blocks(rows, count):
    anchors = torch.randint(0, rows, (count,), generator=torch.Generator().manual_seed(0)).sort().values
    return anchors // 400 * 400, anchors


@pytest.mark.parametrize(("window", "causal"), RULES)
def test_the_rule_is_the_one_written_out(window, causal):
    rows, block = 512, 6
    starts, anchors = random_blocks(rows, 10)
    seen = visibility(starts, anchors, rows, block, window, causal)
    found = seen.allows(torch.arange(60)[:, None], torch.arange(rows + 60))
    for query in range(60):
        (number, slot), reach = divmod(query, block), window or 10**9
        at = anchors[number] + slot
        context = [key for key in range(starts[number], anchors[number]) if at - key < reach]
        own = [k for k in range(block) if abs(slot - k) < reach and (k <= slot or not causal)]
        assert found[query].nonzero()[:, 0].tolist() == context + [rows + number * block + k for k in own]


@pytest.mark.parametrize("block", [16, 6])
@pytest.mark.parametrize(("window", "causal"), RULES)
def test_the_tiles_are_those_of_the_dense_grid(window, causal, block):
    seen = visibility(*random_blocks(1024, 128), 1024, block, window, causal)
    ours = block_mask(seen, 1024)
    theirs = flex.create_block_mask(ours.mask_mod, None, None, 128 * block, 1024 + 128 * block, "cpu")
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices", "q_indices"):
        assert getattr(ours, name).equal(getattr(theirs, name)), name


def test_flex_attention_never_runs_uncompiled():
    seen = visibility(*random_blocks(128, 8), 128, 16, None, False)
    with pytest.raises(UserError, match="uncompiled"):
        attend(torch.zeros(128, 2, 16), torch.zeros(256, 2, 16), torch.zeros(256, 2, 16), block_mask(seen, 128))


@pytest.mark.parametrize("arch", ["dflash", "dflash2", "dspark"])
def test_a_block_sees_neither_its_answer_nor_a_neighbouring_sample(caches, arch):
    trainer = make_trainer(caches("bf16"), arch=arch, pack_tokens=256, anchors=40)
    pack = trainer.reader.read(trainer.job.packs.plan(0))
    before, (anchors, starts, _) = trainer.step.hidden(pack), pack.blocks
    assert len(starts.unique()) > 2
    for block in (0, len(anchors) // 2, len(anchors) - 1):
        visible = torch.zeros(len(pack.rows), dtype=torch.bool)
        visible[starts[block] : anchors[block]] = True
        rows, tokens = pack.rows.clone(), pack.tokens.clone()
        rows[~visible] = rows.roll(7, 0)[~visible]
        tokens[0, torch.arange(len(rows)) != anchors[block]] = 9
        assert trainer.step.hidden(replace(pack, rows=rows, tokens=tokens))[block].equal(before[block])
        rows[anchors[block] - 1] = rows[anchors[block] - 3]  # whereas its own context matters
        assert not trainer.step.hidden(replace(pack, rows=rows))[block].equal(before[block])


@pytest.mark.parametrize("arch", ["dflash", "dspark"])
def test_labels_follow_the_anchor_and_end_with_the_supervised_span(cache, arch):
    trainer = make_trainer(cache, arch=arch, pack_tokens=256, anchors=256)
    pack = trainer.reader.read(trainer.job.packs.plan(0))
    labels, tokens = trainer.step.labels(pack), tokens_of(pack.rows.numpy())
    ids, mask = tokens.ids, tokens.mask
    top_ids, _ = trainer.decodings[0].layout.top(pack.rows)
    assert labels.tokens.shape[1] == (4 if arch == "dspark" else 3) and not labels.live.all()
    for block, anchor in enumerate(pack.blocks[0].tolist()):
        for slot, live in enumerate(labels.live[block]):
            at = anchor + slot + 1
            assert live == (at < len(mask) and mask[anchor : at + 1].all())
            if live:
                assert (labels.tokens[block, slot], labels.previous[block, slot]) == (ids[at], ids[at - 1])
                assert labels.top_ids[block, slot].equal(top_ids[at - 1])


def test_anchors_are_drawn_evenly_from_the_supervised_positions():
    mask, positions = np.array([0, 0, 1, 1, 1, 0, 1, 0, 1, 1, 1, 1], bool), np.arange(12)
    counts = np.bincount(np.concatenate([draw_blocks(mask, positions, 2, [seed])[0] for seed in range(2000)]))
    assert counts.nonzero()[0].tolist() == [2, 3, 8, 9, 10] and counts[counts > 0] == pytest.approx(800, rel=0.1)


def test_best_fit_leaves_little_padding():
    lengths = np.random.default_rng(0).lognormal(np.log(1200), 0.8, 4096).clip(1, 4096).astype(int)
    filled = np.bincount(best_fit(lengths, 4096), lengths)
    assert filled.max() <= 4096 and filled.mean() > 0.98 * 4096


def test_each_epoch_has_every_sample_once_and_the_first_follows_the_shards(caches, monkeypatch):
    monkeypatch.setattr("dflash_pipeline.train.data.order.WINDOW", 10)
    packing = Packing([FeatureCache.open(caches(codec)) for codec in ("q8", "q4")], 128, seed=0)
    epochs = [[packing.plan(epoch * len(packing) + n) for n in range(len(packing))] for epoch in range(2)]
    for plans in epochs:
        found = sorted((plan.cache, sample) for plan in plans for sample in plan.samples)
        assert found == [(cache, sample) for cache in range(2) for sample in range(6, 60)]
    windows = [[(plan.samples[0] - 6) // 10 for plan in plans if plan.cache == 0] for plans in epochs]
    assert windows[0] == sorted(windows[0]) != windows[1]
    assert [plan.cache for plan in epochs[0][:4]] == [0, 1, 0, 1]


def test_tracing_in_one_thread_breaks_compiled_code_in_another():
    """The race that the design exists to avoid. It needs no cold compile cache."""
    seen, x = visibility(*random_blocks(128, 8), 128, 16, None, False), torch.randn(256, 2, 16)
    compiled = torch.compile(attend, fullgraph=True, dynamic=False, backend="aot_eager")
    arguments = x[:128], x, x, block_mask(seen, 128)
    compiled(*arguments)
    parked, released = threading.Event(), threading.Event()

    def traced(value):
        parked.set()
        released.wait(60)
        return value

    tracer = threading.Thread(target=torch.fx.symbolic_trace, args=[traced])
    tracer.start()
    parked.wait(60)
    try:
        with pytest.raises(RuntimeError, match="FX to symbolically trace"):
            compiled(*arguments)
    finally:
        released.set()
        tracer.join()


@pytest.mark.parametrize("options", [{"sliding_window": 20}, {"arch": "dflash2"}, {"arch": "dspark"}], ids=str)
def test_the_warmed_path_matches_sdpa_never_traces_again_and_refuses_a_second_thread(cache, monkeypatch, options):
    """A GPU's very graphs, on torch's reference kernel for flex_attention, which has a backward on the CPU too."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    torch.compiler.reset()
    plain, compiled = (make_trainer(cache, backend, **options) for backend in (None, "aot_eager"))
    expected, traces, errors = step_gradients(plain), [], []

    def from_another_thread():
        try:
            compiled.step(blank, backward=True)
        except RuntimeError as error:
            errors.append(str(error))

    blank = compiled.reader.blank()
    with compiled.compiler.warmed(compiled.warm_up):
        monkeypatch.setattr(torch.fx.Tracer, "trace", lambda *_: traces.append(threading.current_thread()))
        found = step_gradients(compiled)
        assert compiled.validate(lambda: None)["loss"] == pytest.approx(plain.validate(lambda: None)["loss"], rel=1e-4)
        intruder = threading.Thread(target=from_another_thread)
        intruder.start()
        intruder.join()
        with pytest.raises(RuntimeError, match="fail_on_recompile"):
            compiled.step(replace(blank, rows=blank.rows[:64]), backward=False)
    assert not traces and "belongs to the thread" in errors[0]
    assert all(relative_error(found[name], gradient) < 1e-4 for name, gradient in expected.items())
