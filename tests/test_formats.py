"""Files of every released format version open, whole. A fixture never changes; a new version adds its own."""

import json
import shutil
import tarfile

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import zarr

from dflash_pipeline.api import FeatureCache, TrainSettings, UserError, export, inspect, train
from dflash_pipeline.common.cache.codecs import CODECS
from dflash_pipeline.train.model.saved import SavedDrafter
from support import ROOT
from support.chats import read_rows
from support.results import relative_error


@pytest.fixture(params=sorted(ROOT.glob("tests/fixtures/format-*.tar.xz")), ids=lambda path: path.name)
def old(request, tmp_path):
    """A cache of each codec with its decoded samples, and a run stopped at step 2 of 4 with what it should become."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def read_as_the_docs_say(folder, sample):
    """docs/cache-format.md, with stock zarr and nothing of ours."""
    group = zarr.open_group(folder, mode="r")
    about, (length, shard, row, _, _) = group.attrs["dflash_cache"], group["index"][sample]
    name = "validation" if sample < about["validation_samples"] else "features"
    first = shard * about["shard_tokens"][name] + row
    rows, hidden, taps = (
        group[name][first : first + length],
        about["target_config"]["hidden_size"],
        len(about["layers"]),
    )
    words, data = rows[:, :4].copy().view("<u4")[:, 0], rows[:, 4 + 6 * about["top_k"] :]
    if name == "validation" or about["codec"] == "bf16":
        return words & 0x7FFFFFFF, words >> 31, (data.copy().view("<u2").astype("<u4") << 16).view("<f4")
    tensors = safetensors.numpy.load_file(folder / "meta/calibration.safetensors")
    count = sum(key.startswith("basis.") for key in tensors)
    scales, at, total = data[:, : 4 * count].copy().view("<f4"), 4 * count, np.tile(tensors["offset"], (length, 1))
    for band in range(count):
        basis, levels = tensors[f"basis.{band}"].astype("f4"), tensors[f"levels.{band}"]
        bits, start = len(levels).bit_length() - 1, 0 if about["codec"] == "pca" else band * taps // count * hidden
        packed = data[:, at : (at := at + basis.shape[1] * bits // 8)]
        codes = np.unpackbits(packed, axis=1, bitorder="little").reshape(length, -1, bits) @ (1 << np.arange(bits))
        total[:, start : start + len(basis)] += scales[:, [band]] * (levels[codes] @ basis.T)
    return words & 0x7FFFFFFF, words >> 31, total * tensors["divisor"]


@pytest.mark.parametrize("codec", CODECS)
def test_caches(old, codec):
    cache, expected = FeatureCache.open(old / codec), safetensors.torch.load_file(old / f"{codec}.safetensors")
    assert inspect(old / codec, verify=True, sample=0).complete
    by_the_docs = zip(*(read_as_the_docs_say(old / codec, sample) for sample in range(len(cache))))
    for name, parts in zip(("input_ids", "loss_mask", "features"), by_the_docs):
        for found in (torch.cat([getattr(sample, name) for sample in cache]), torch.tensor(np.concatenate(parts))):
            assert relative_error(found, expected[name]) < 1e-5


def test_a_checkpoint_exports_and_resumes(old):
    export(old / "run", old / "exported")
    ours, expected = (SavedDrafter.open(old / name) for name in ("exported", "drafter"))
    assert ours.config == expected.config and all(ours.tensor(n).equal(expected.tensor(n)) for n in expected.places)
    options = json.loads((old / "options.json").read_text())
    train(TrainSettings(cache=[old / "q8"], out=old / "run", **options))
    losses = [row["loss"] for row in read_rows(old / "run/metrics.jsonl")]
    assert losses == pytest.approx(json.loads((old / "losses.json").read_text()), rel=1e-3)


def test_a_newer_format_asks_for_an_upgrade(tmp_path, cache, run):
    root = shutil.copytree(cache, tmp_path / "cache") / "zarr.json"
    state = next(shutil.copytree(run, tmp_path / "run").glob("checkpoints/*/state.json"))
    for path, use in (
        (root, lambda: inspect(tmp_path / "cache")),
        (state, lambda: export(tmp_path / "run", tmp_path / "d")),
    ):
        path.write_text(path.read_text().replace('"version": 1', '"version": 99'))
        with pytest.raises(UserError, match=r"format 99\. Upgrade"):
            use()
