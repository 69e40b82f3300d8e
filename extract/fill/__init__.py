"""A plan to filled shards: the target's features, the codec's calibration and the queue of shards."""
