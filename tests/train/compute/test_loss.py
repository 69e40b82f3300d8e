"""The chunked loss and its hand-made gradient, against the formulas under autograd."""

import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from dflash_pipeline.train.compute import loss
from dflash_pipeline.train.compute.recipe import paper_gamma
from support.results import relative_error
from support.targets import VOCABULARY
from support.trainers import errors_against, first_pack, make_trainer, step_gradients


class Plain(NamedTuple):
    loss: torch.Tensor
    weight: torch.Tensor
    accepted: list[int]
    feature_loss: torch.Tensor


def plain_weights(recipe, live, label_chances):
    weights = torch.zeros(live.shape)
    for block, chances in enumerate(label_chances.tolist()):
        count = int(live[block].sum())
        survival = [math.prod(0.5 + 0.5 * chance for chance in chances[: slot + 1]) for slot in range(count)]
        for slot in range(count):
            dpace = sum(survival[slot:])
            decay = math.exp(-slot / recipe.gamma)
            weights[block, slot] = {"decay": decay, "dpace": dpace, "both": decay * dpace}[recipe.weighting]
    return weights


def plain_feature_loss(model, states, weights):
    context = states.context.detach()
    normalised = context / context.square().mean(1, keepdim=True).sqrt()
    wanted = normalised - normalised.mean(0)
    total = torch.zeros(())
    for block, slot in weights.nonzero().tolist():
        guess = model.feature_head(states.hidden[block, slot])
        total = total + weights[block, slot] * F.mse_loss(guess, wanted[states.anchors[block] + slot])
    return total


def plain_loss(trainer, pack):
    model = trainer.model
    recipe = trainer.spec.loss
    labels = trainer.pack_pass.labels(pack)
    states = trainer.pack_pass.states(pack)
    hidden = states.hidden
    logits = hidden @ trainer.pack_pass.loss.head.weight.T
    if model.config.arch == "dspark":
        logits = logits + model.markov_head(labels.previous)
    p = logits.softmax(2)
    label = F.one_hot(labels.tokens, VOCABULARY)
    top = (labels.top_logprobs / recipe.teacher_temperature).exp()
    teacher = torch.zeros_like(p).scatter_add(2, labels.top_ids, top / top.sum(2, keepdim=True))
    wanted = (1 - recipe.distill) * label + recipe.distill * teacher
    distance = (p - teacher).abs().sum(2)
    losses = (1 - recipe.l1) * -(wanted * p.log()).sum(2) + recipe.l1 * distance
    choices = logits.argmax(2)
    if model.config.arch == "dflash2":
        best = logits.detach().topk(model.candidates)
        scores = best.values + model.candidate_selector(hidden, labels.previous, best.indices)
        losses = losses - (wanted.gather(2, best.indices) * scores.log_softmax(2)).sum(2)
        choices = best.indices.gather(2, scores.argmax(2, keepdim=True))[..., 0]
    if model.config.arch == "dspark":
        confidence = model.confidence_head(hidden, model.markov_head.markov_w1(labels.previous))
        losses = losses + F.binary_cross_entropy_with_logits(confidence, 1 - distance.detach() / 2, reduction="none")
    weights = plain_weights(recipe, labels.live, (p.detach() * label).sum(2))
    right = ((choices == labels.tokens) & labels.live).tolist()
    accepted = [[*slots, False].index(False) for slots in right]
    feature_loss = recipe.feature_loss and recipe.feature_loss * plain_feature_loss(model, states, weights)
    return Plain((losses * weights).sum(), weights.sum(), accepted, feature_loss)


@pytest.mark.parametrize(
    "options",
    [
        {"weighting": "decay", "distill": 0, "feature_loss": 0},
        {"weighting": "dpace", "distill": 0, "feature_loss": 1.5},
        {"weighting": "both", "distill": 0.7, "teacher_temperature": 0.5, "l1": 0.3},
        {"arch": "dflash2"},
        {"arch": "dspark"},
    ],
    ids=str,
)
def test_loss_and_gradient_equal_the_plain_formulas(cache, monkeypatch, options):
    monkeypatch.setattr(loss, "CHUNK_SLOTS", 20)  # several chunks, the last one short
    monkeypatch.setattr("dflash_pipeline.train.compute.head.PAIRS_AT_ONCE", 500)  # and parts within them
    trainer = make_trainer(cache, head_gradient="exact", **options)
    if trainer.model.candidates > 1:  # a random drafter's best 16 would hold none of the teacher's tokens
        trainer.model.candidates = 512
    pack = first_pack(trainer)
    weights = trainer.parallel.weights
    expected = plain_loss(trainer, pack)
    gradients = torch.autograd.grad(expected.loss + expected.feature_loss, list(weights.values()))
    trainer.parallel.before_pack(first=True, last=True)
    outcome = trainer.pack_pass(pack, backward=True)
    torch.testing.assert_close(outcome.loss, expected.loss.detach(), rtol=1e-4, atol=0)
    torch.testing.assert_close(outcome.weight, expected.weight, rtol=1e-4, atol=0)
    assert outcome.accepted.tolist() == expected.accepted
    for name, gradient in zip(weights, gradients):
        assert relative_error(trainer.parallel.collect()[name], gradient) < 1e-4, name


def test_the_sparse_head_keeps_the_loss_and_nearly_keeps_the_gradient(cache):
    exact = step_gradients(make_trainer(cache, head_gradient="exact", feature_loss=0))
    errors = errors_against(exact, step_gradients(make_trainer(cache, head_gradient="sparse", feature_loss=0)))
    assert errors.pop("loss") == 0
    assert min(errors.values()) > 0 and max(errors.values()) < 0.1  # measured: 0.073, with an untrained drafter


def test_the_papers_gammas():
    assert [paper_gamma(block) for block in (16, 10, 8)] == [7, 5, 4]
