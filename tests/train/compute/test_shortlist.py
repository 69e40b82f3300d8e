"""The sampled head, against the exact one."""

import pytest
import torch
from torch.nn.attention import flex_attention as flex

from dflash_pipeline.common.workers.compiler import Compiler
from dflash_pipeline.train.compute.head import Head
from dflash_pipeline.train.compute.labels import Labels
from dflash_pipeline.train.compute.shortlist import Shortlister
from dflash_pipeline.train.model.drafter import States
from support.trainers import errors_against, first_pack, make_trainer, step_gradients

VOCABULARY = 16384
BLOCKS = 20
SLOTS = 7


def head_and_hidden(spread):
    """Logits of noise, plus `spread` times a Zipf law over tokens in no order."""
    torch.manual_seed(0)
    weight = torch.randn(VOCABULARY, 32) / 32**0.5
    weight[:, 0] = -spread * torch.arange(1, VOCABULARY + 1).log()[torch.randperm(VOCABULARY)]
    hidden = torch.randn(BLOCKS, SLOTS, 32)
    hidden[..., 0] = 1
    return Head(weight, Compiler(None)), hidden


def random_labels(live=True):
    tokens = torch.randint(VOCABULARY, (BLOCKS, SLOTS))
    top_ids = torch.randint(VOCABULARY, (BLOCKS, SLOTS, 4))
    return Labels(
        tokens, tokens, torch.full(tokens.shape, live), top_ids, torch.zeros(top_ids.shape), torch.zeros_like(tokens)
    )


@pytest.mark.parametrize("spread", [0.0, 1.0, 2.0])
def test_the_softmaxs_sum_is_close_for_one_pack_and_right_on_average(spread):
    """Only a quarter of the tokens is listed, so without their counts a flat softmax would lose most of its sum."""
    head, hidden = head_and_hidden(spread)
    exact = head.logits(hidden.flatten(0, 1)).exp().sum(1)
    shortlister = Shortlister.of(head)
    lists = [shortlister(hidden, random_labels()) for _ in range(64)]
    errors = torch.stack([one.head.logits(hidden.flatten(0, 1)).exp().sum(1) / exact - 1 for one in lists])
    assert 0 < errors.abs().mean() < 0.02
    assert errors.mean(0).abs().mean() < errors.abs().mean() / 4


def test_labels_and_the_teachers_tokens_keep_their_logits_however_unlikely_the_drafter_finds_them():
    head, hidden = head_and_hidden(spread=2.0)
    labels = random_labels()
    shortlist = Shortlister.of(head)(hidden, labels)
    listed = labels.within(shortlist.vocabulary)
    assert listed.live.all()
    ids = torch.cat([labels.tokens[..., None], labels.top_ids], 2)
    rows = torch.cat([listed.tokens[..., None], listed.top_ids], 2)
    torch.testing.assert_close(shortlist.head.logits(hidden).gather(2, rows), head.logits(hidden).gather(2, ids))


def test_a_pack_gets_the_same_list_whatever_came_before_and_another_pack_another():
    head, hidden = head_and_hidden(spread=1.0)
    labels = random_labels()
    used = Shortlister.of(head)
    other = used(hidden, random_labels()).vocabulary.tokens
    tokens = used(hidden, labels).vocabulary.tokens
    assert tokens.equal(Shortlister.of(head)(hidden, labels).vocabulary.tokens)
    assert torch.isin(tokens, other).float().mean() < 0.7


def test_a_blank_pack_has_finite_logits():
    head, hidden = head_and_hidden(spread=1.0)
    assert Shortlister.of(head)(hidden, random_labels(live=False)).head.logits(hidden).isfinite().all()


def test_a_small_vocabulary_gets_all_its_logits():
    assert Shortlister.of(Head(torch.ones(8000, 4), Compiler(None))) is None


def test_no_label_is_lost_in_a_pack_with_more_of_them_than_a_list_has_room_for(cache):
    trainer = make_trainer(cache, head_gradient="sampled")
    loss = trainer.pack_pass.loss
    vocabulary, width = loss.head.weight.shape
    torch.manual_seed(0)
    tokens = torch.randperm(vocabulary)[: 3 * 2000].view(-1, 3)
    assert tokens.numel() > loss.shortlister.length
    labels = Labels(tokens, tokens, tokens >= 0, tokens[..., None], torch.zeros(*tokens.shape, 1), 0 * tokens)
    states = States(torch.randn(*tokens.shape, width, requires_grad=True), None, None, None)
    sampled = loss(states, labels, backward=True)
    exact = loss(states, labels, backward=False)
    assert states.hidden.grad.abs().sum(2).all()
    assert sampled.loss == pytest.approx(float(exact.loss), rel=0.01)


def test_weights_that_are_not_finite_show_in_the_loss(cache):
    trainer = make_trainer(cache, head_gradient="sampled")
    trainer.model.norm.weight.data[0] = torch.nan
    trainer.parallel.before_pack(first=True, last=True)
    assert trainer.pack_pass(first_pack(trainer), backward=True).loss.isnan()


@pytest.mark.parametrize(("precision", "bound"), [("bf16", 0.06), ("fp8", 0.15)])
def test_a_step_is_close_to_the_exact_one_and_validation_is_exact(cache, precision, bound):
    """An untrained drafter is the worst case, at 0.04 and 0.09. In float8 any change moves the rounding too."""
    exact = make_trainer(cache, head_gradient="exact", precision=precision)
    sampled = make_trainer(cache, head_gradient="sampled", precision=precision)
    errors = errors_against(step_gradients(exact), step_gradients(sampled))
    assert 0 < errors.pop("loss") < 1e-3
    assert max(errors.values()) < bound
    assert sampled.validate() == exact.validate()


def test_a_step_with_two_lists_in_each_pack_is_close_to_the_exact_one(cache, monkeypatch):
    monkeypatch.setattr(Shortlister, "most_slots", lambda *_: 320)  # a pack has 512
    options = {"pack_tokens": 512, "anchors": 64, "block_size": 8}
    exact = make_trainer(cache, head_gradient="exact", **options)
    sampled = make_trainer(cache, head_gradient="sampled", **options)
    live_slots = []
    make_list = Shortlister.__call__

    def noting_live_slots(self, hidden, labels):
        live_slots.append(int(labels.live.sum()))
        return make_list(self, hidden, labels)

    monkeypatch.setattr(Shortlister, "__call__", noting_live_slots)
    errors = errors_against(step_gradients(exact), step_gradients(sampled))
    assert len(live_slots) == 2 * sampled.spec.data.batch_packs and all(live_slots)
    assert 0 < errors.pop("loss") < 1e-3
    assert max(errors.values()) < 0.06


def test_dspark_gets_all_logits_since_its_bias_learns_for_every_token(cache):
    exact = step_gradients(make_trainer(cache, arch="dspark", head_gradient="exact"))
    sampled = step_gradients(make_trainer(cache, arch="dspark", head_gradient="sampled"))
    assert max(errors_against(exact, sampled).values()) == 0


def test_an_architecture_is_offered_tokens_with_their_own_logits(cache):
    trainer = make_trainer(cache, arch="dflash2", head_gradient="sampled")
    predict = trainer.model.predict
    offsets = []

    def noting_offsets(states, previous, bias, scores):
        logits = trainer.pack_pass.loss.head.logits(states.hidden)
        offsets.append((scores.candidate_logits - logits.gather(2, scores.candidates)).flatten())
        return predict(states, previous, bias, scores)

    trainer.model.predict = noting_offsets
    step_gradients(trainer)
    assert torch.cat(offsets).abs().max() < 1e-4


@pytest.mark.parametrize("most_slots", [64, 40], ids=["one list", "a list and a shorter chunk's"])
def test_the_warmed_path_never_compiles_again(cache, monkeypatch, most_slots):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
    monkeypatch.setattr(Shortlister, "most_slots", lambda *_: most_slots)  # a pack has 64
    torch.compiler.reset()
    options = {"head_gradient": "sampled", "draft_layers": 1, "short_blocks": 0}
    expected = step_gradients(make_trainer(cache, **options))
    trainer = make_trainer(cache, "aot_eager", **options)
    with trainer.compiler.warmed(trainer.warm_up):
        assert errors_against(expected, step_gradients(trainer))["loss"] < 1e-3
        assert trainer.validate().loss > 0
