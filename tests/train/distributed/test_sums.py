"""Gradients in bfloat16, as a GPU has them. Whole runs on the CPU have only float32."""

import pytest
import torch

from dflash_pipeline.common.workers.processes import run_workers
from dflash_pipeline.train.distributed import parallel
from dflash_pipeline.train.distributed.sums import MOST_NARROW_PACKS
from support.ranks import summed_in_bfloat16
from support.results import relative_error
from support.trainers import fresh_trainer


def random_gradients(world, packs, mean=0.0):
    return (mean + torch.randn(world, packs, 4096, generator=torch.Generator().manual_seed(packs))).bfloat16()


def test_one_rank_sums_in_float32():
    gradients = random_gradients(1, 5)
    [[found]] = run_workers(summed_in_bfloat16, [["cpu"]], [(gradients, False)])
    assert found["weight"] == sum(gradients[0].float()).tolist()


def test_ranks_round_their_sums_once_for_the_way(forked_workers):
    cases = [(random_gradients(2, packs), False) for packs in (1, 2, 5)]
    owners, others = run_workers(summed_in_bfloat16, [["cpu"]] * 2, cases)
    for (gradients, _), found in zip(cases, owners, strict=True):
        assert found["weight"] == sum(sum(packs.float()).bfloat16() for packs in gradients).tolist()
    assert not any(others)


@pytest.mark.parametrize("mean", [0, 3], ids=["independent packs", "packs that agree"])
def test_the_longest_narrow_sum_errs_by_less_than_a_percent(mean):
    gradients = random_gradients(1, MOST_NARROW_PACKS, mean)
    [[found]] = run_workers(summed_in_bfloat16, [["cpu"]], [(gradients, True)])
    assert 0.003 < relative_error(torch.tensor(found["weight"]), gradients[0].float().sum(0)) < 0.01


@pytest.mark.parametrize(
    ("precision", "packs", "is_narrow"),
    [("fp8", MOST_NARROW_PACKS, True), ("fp8", MOST_NARROW_PACKS + 1, False), ("bf16", 2, False)],
)
def test_only_short_sums_of_matrices_in_fp8_runs_are_narrow(cache, monkeypatch, precision, packs, is_narrow):
    monkeypatch.setattr(parallel, "compute_dtype", lambda _: torch.bfloat16)
    replica = fresh_trainer(cache, precision=precision, batch_packs=packs).parallel
    replica.before_pack(first=True, last=False)
    sum(weight.sum() for weight in replica.weights.values()).backward()
    narrow = {name for name, total in replica.collect().items() if total.dtype == torch.bfloat16}
    assert narrow == {name for name in replica.weights if is_narrow and replica.weights[name].ndim == 2}


def test_an_update_from_bfloat16_gradients_is_that_from_their_float32_copies(cache):
    def updated(dtype):
        trainer = fresh_trainer(cache)
        torch.manual_seed(0)
        gradients = {name: torch.randn_like(master).bfloat16() for name, master in trainer.optimizer.masters.items()}
        norm = trainer.update({name: gradient.to(dtype) for name, gradient in gradients.items()}, weight=7, lr=0.01)
        return norm, trainer.optimizer.tensors()

    norm, tensors = updated(torch.bfloat16)
    expected_norm, expected = updated(torch.float32)
    assert norm == expected_norm > 1  # so they were clipped
    assert all(tensor.equal(expected[key]) for key, tensor in tensors.items())
