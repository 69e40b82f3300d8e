"""Telling which samples of different caches answer the same prompt."""

import numpy as np

from .reader import FeatureCache


def prompt_keys(cache: FeatureCache, samples: range) -> np.ndarray:
    """uint64 [samples]. It needs only the plan, and reads each file of tokens once."""
    keys = (cache.planned_tokens(range(sample, sample + 1)).prompt_key() for sample in samples)
    return np.fromiter(keys, np.uint64, len(samples))
