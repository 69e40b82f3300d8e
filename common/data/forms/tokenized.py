"""Token ids, with a loss mask or with the labels that transformers takes."""

from itertools import compress
from typing import Any

from dflash_pipeline.common.data.columns import Columns
from dflash_pipeline.common.data.conversation import Tokenized
from dflash_pipeline.common.data.limits import MAX_TOKENS
from dflash_pipeline.common.data.values import as_list
from dflash_pipeline.common.errors import RowError

IGNORED_LABEL = -100


def read(columns: Columns) -> Tokenized | None:
    if "input_ids" not in columns:
        return None
    ids = as_list(columns["input_ids"], "input_ids")
    if len(ids) > MAX_TOKENS:
        raise RowError(f"input_ids has over {MAX_TOKENS:,} tokens")
    mask = _loss_mask(columns, ids)
    if len(mask) != len(ids) or not all(type(token) is int for token in ids):
        raise RowError("input_ids must be integers, and as many as in loss_mask or labels")
    is_real = _as_mask(columns.get("attention_mask") or [1] * len(ids), "attention_mask")
    if len(is_real) != len(ids):
        raise RowError("attention_mask and input_ids differ in length")
    return Tokenized(list(compress(ids, is_real)), list(compress(mask, is_real)))


def _loss_mask(columns: Columns, ids: list[Any]) -> list[bool]:
    if "loss_mask" in columns:
        return _as_mask(columns["loss_mask"], "loss_mask")
    if "labels" not in columns:
        raise RowError("input_ids come without loss_mask or labels")
    labels = as_list(columns["labels"], "labels")
    if any(label not in (IGNORED_LABEL, token) for label, token in zip(labels, ids)):
        raise RowError("labels must equal input_ids, unshifted, or be -100")
    return [label != IGNORED_LABEL for label in labels]


def _as_mask(value: Any, name: str) -> list[bool]:
    """Python would take "0", -100 and NaN for true."""
    weights = [weight or 0 for weight in as_list(value, name)]
    if not all(isinstance(weight, int | float) and weight >= 0 for weight in weights):
        raise RowError(f"{name} must hold 0 and 1, as numbers")
    return [weight > 0 for weight in weights]
