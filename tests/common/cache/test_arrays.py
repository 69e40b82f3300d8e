"""A cache is a zarr group."""

import numpy as np
import torch
import zarr

from dflash_pipeline.api import FeatureCache


def test_stock_zarr_reads_what_the_direct_reader_does(cache):
    group = zarr.open_group(cache, mode="r")
    opened = FeatureCache.open(cache)
    assert sorted(group.array_keys()) == ["features", "index", "input_ids", "loss_mask", "validation"]
    assert np.array_equal(group["input_ids"][:], torch.cat([sample.input_ids for sample in opened]))
    assert np.array_equal(group["loss_mask"][:], torch.cat([sample.loss_mask for sample in opened]))
    for sample, (length, shard, offset, _source, _line) in enumerate(group["index"][:]):
        array = group[opened.shard_of(sample).array]
        entries = np.empty((length, array.shape[1]), np.uint8)
        opened.read_entries(sample, entries)
        first_entry = shard * array.shards[0] + offset
        assert np.array_equal(array[first_entry : first_entry + length], entries)
