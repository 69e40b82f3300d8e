import pytest

from dflash_pipeline.api import FeatureCache, TrainSettings
from dflash_pipeline.train.data.pack import PackReader
from dflash_pipeline.train.resolve import resolve
from support.commands import TINY_RUN, extract_to, train_to
from support.runs import reseal, train_and_stop


@pytest.fixture(scope="module")
def sibling(tmp_path_factory, target, data):
    """It trains on all of the rows, those that `cache` holds out included."""
    folder = tmp_path_factory.mktemp("sibling") / "cache"
    extract_to(folder, target, data, val_fraction=0)
    return folder


def prompt_of(cache, sample):
    tokens = cache.planned_tokens(range(sample, sample + 1))
    return tuple(tokens.ids[: tokens.mask.argmax()])


def prompts_trained_on(monkeypatch):
    prompts = []
    read = PackReader.read

    def noted(reader, plan):
        cache = reader.caches[plan.cache]
        prompts.extend(prompt_of(cache, sample) for sample in plan.samples if sample in cache.training_samples)
        return read(reader, plan)

    monkeypatch.setattr(PackReader, "read", noted)
    return prompts


def test_prompts_that_another_cache_holds_out_are_not_trained_on(tmp_path, cache, sibling, monkeypatch, capsys):
    first = FeatureCache.open(cache)
    held_out = {prompt_of(first, sample) for sample in first.held_out_samples}
    trained_on = prompts_trained_on(monkeypatch)
    train_to(tmp_path, [cache, sibling], epochs=1, batch_packs=1, pack_tokens=1024, draft_layers=1)
    assert not held_out & set(trained_on)
    assert len(trained_on) == 2 * len(first.training_samples)
    assert f"Leaving out {len(held_out)} of the training samples of {sibling}" in capsys.readouterr().err


def test_a_run_begun_in_format_1_keeps_its_order(tmp_path, cache, sibling, capsys):
    options = {"steps": 3, "batch_packs": 1}
    train_and_stop(tmp_path, [cache, sibling], after_step=1, **options)
    reseal(tmp_path / "checkpoints/step-0000001/state.json", version=1, inputs=None, length=None)
    capsys.readouterr()
    train_and_stop(tmp_path, [cache, sibling], after_step=1, **options)
    train_to(tmp_path, [cache, sibling], **options)
    settings = TrainSettings(cache=[cache, sibling], out=tmp_path, **TINY_RUN)
    all_packs = len(resolve(settings, separates_prompts=False).data.training)
    printed = capsys.readouterr().err
    assert "Leaving out" not in printed and printed.count(f"of {all_packs} packs") == 2
