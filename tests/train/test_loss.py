"""The chunked loss and its hand-made gradient, against the formulas under autograd."""

import math

import pytest
import torch
import torch.nn.functional as F

from dflash_pipeline.common.workers.compiler import Compiler
from dflash_pipeline.train.compute import head, loss
from dflash_pipeline.train.compute.optimizer import Optimizer, Schedule
from support import VOCABULARY, make_trainer, relative_error


def plain_loss(trainer, pack):
    model, recipe, labels = trainer.step.model, trainer.job.recipe, trainer.step.labels(pack)
    hidden = trainer.step.hidden(pack)
    logits = hidden @ trainer.step.loss.head.weight.T
    if model.markov_head:
        logits = logits + model.markov_head.markov_w2(model.markov_head.markov_w1(labels.previous))
    p, label = logits.softmax(2), F.one_hot(labels.tokens, VOCABULARY)
    top = (labels.top_logprobs / recipe.teacher_temperature).exp()
    teacher = torch.zeros_like(p).scatter_add(2, labels.top_ids, top / top.sum(2, keepdim=True))
    wanted, distance = (1 - recipe.distill) * label + recipe.distill * teacher, (p - teacher).abs().sum(2)
    losses = (1 - recipe.l1) * -(wanted * p.log()).sum(2) + recipe.l1 * distance
    choices = logits.argmax(2)
    if model.candidate_selector:
        best = logits.detach().topk(16)
        scores = best.values + model.candidate_selector(hidden, labels.previous, best.indices)
        losses = losses - (wanted.gather(2, best.indices) * scores.log_softmax(2)).sum(2)
        choices = best.indices.gather(2, scores.argmax(2, keepdim=True))[..., 0]
    if model.confidence_head:
        confidence = model.confidence_head(hidden, model.markov_head.markov_w1(labels.previous))
        losses = losses + F.binary_cross_entropy_with_logits(confidence, 1 - distance.detach() / 2, reduction="none")
    weights, runs = torch.zeros_like(losses), []
    for block, q in enumerate((p.detach() * label).sum(2).tolist()):
        live = int(labels.live[block].sum())
        for j in range(live):
            dpace = sum(math.prod(0.5 + 0.5 * q[i] for i in range(m + 1)) for m in range(j, live))
            decay = math.exp(-j / recipe.gamma)
            weights[block, j] = {"decay": decay, "dpace": dpace, "both": decay * dpace}[recipe.weighting]
        runs.append(next((j for j in range(live) if choices[block, j] != labels.tokens[block, j]), live))
    return (losses * weights).sum(), weights.sum(), runs


@pytest.mark.parametrize(
    "options",
    [
        {"weighting": "decay", "distill": 0},
        {"weighting": "dpace", "distill": 0},
        {"weighting": "both", "distill": 0.7, "teacher_temperature": 0.5, "l1": 0.3},
        {"arch": "dflash2"},
        {"arch": "dspark"},
    ],
    ids=str,
)
def test_loss_and_gradient_equal_the_plain_formulas(cache, monkeypatch, options):
    monkeypatch.setattr(loss, "CHUNK_ROWS", 20)  # several chunks, the last one short
    trainer = make_trainer(cache, **options)
    pack, weights = trainer.reader.read(trainer.job.packs.plan(0)), trainer.ranks.weights
    expected, weight, runs = plain_loss(trainer, pack)
    gradients = torch.autograd.grad(expected, list(weights.values()))
    trainer.ranks.before_pack(first=True, last=True)
    outcome = trainer.step(pack, backward=True)
    torch.testing.assert_close((outcome.loss, outcome.weight), (expected.detach(), weight), rtol=1e-4, atol=0)
    assert outcome.runs.tolist() == runs
    for name, gradient in zip(weights, gradients):
        assert relative_error(trainer.ranks.collect()[name], gradient) < 1e-4, name


@pytest.mark.parametrize(("spread", "bound"), [(0.0, 0.02), (1.0, 0.01), (2.0, 0.005)])
def test_the_sparse_head_gradient_is_close_for_flat_and_peaked_distributions(spread, bound):
    """When flat, it leaves out a noise of sqrt(e / vocabulary) against pulls of about 0.35: 2%."""
    torch.manual_seed(0)
    weight = torch.randn(49152, 32) + 3
    logits = torch.randn(300, 49152) - spread * torch.arange(1, 49153).log()[torch.randperm(49152)]  # Zipf's law
    ids = torch.cat([torch.randint(49152, (300, 1)), logits.topk(8).indices], 1)
    arguments = logits, logits.logsumexp(1), ids, torch.rand(300, 9).softmax(1) * torch.rand(300, 1)
    sparse, exact = (head.Head(weight, Compiler(None), sparse).hidden_gradient(*arguments) for sparse in (True, False))
    assert 0 < relative_error(sparse, exact) < bound


def test_the_papers_gammas():
    assert [loss.paper_gamma(block) for block in (16, 10, 8)] == [7, 5, 4]


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_the_optimizer_agrees_with_torchs(shape):
    torch.manual_seed(0)
    start = {"fc.weight": torch.randn(shape), "norm.weight": torch.randn(8)}
    ours = Optimizer({name: weight.clone() for name, weight in start.items()}, muon=True, weight_decay=0.1)
    theirs = {name: weight.clone().requires_grad_() for name, weight in start.items()}
    muon = torch.optim.Muon([theirs["fc.weight"]], lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW([theirs["norm.weight"]], lr=0.01, betas=(0.9, 0.95), weight_decay=0)
    for _ in range(5):
        for weight in theirs.values():
            weight.grad = torch.randn_like(weight)
        ours.update({name: weight.grad.clone() for name, weight in theirs.items()}, 0.01)
        muon.step()
        adamw.step()
    for name, bound in (("fc.weight", 0.03), ("norm.weight", 1e-4)):  # torch's Muon iterates in bf16
        assert relative_error(ours.masters[name] - start[name], theirs[name].detach() - start[name]) < bound


def test_the_rate_warms_up_holds_and_decays():
    short, long = Schedule(1.0, 4, 20), Schedule(1.0, 4, 100)
    assert [short.rate(done) for done in (0, 3, 15, 16, 19)] == pytest.approx([0.25, 1, 1, 0.8, 0.2])
    assert all(short.rate(done) == long.rate(done) for done in range(short.decay_from))
