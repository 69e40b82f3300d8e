"""FlashAttention-2's three passes in Triton, over the tiles that walks.py lists. The tile sizes were tuned on an H200.

Each program owns one tile of one head and writes only that, so results do not depend on the order of the programs.
Logarithms are to the base 2, which is the one that the GPU computes in.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from . import walks

TILE = tl.constexpr(walks.TILE)
OWN_TILE = tl.constexpr(walks.OWN_TILE)
WHOLE_FROM = tl.constexpr(walks.WHOLE_FROM)
WHOLE_TO = tl.constexpr(walks.WHOLE_TO)
PARTIAL_COUNT = tl.constexpr(walks.PARTIAL_COUNT)
PARTIALS = tl.constexpr(walks.PARTIALS)
LN_2 = tl.constexpr(math.log(2))
LOWEST_PEAK = tl.constexpr(-1e30)  # finite, since a query may see nothing in the first tiles of its walk


def forward(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, of_queries: Tensor) -> tuple[Tensor, Tensor]:
    """The output, and the log of each softmax's sum as [heads, slots]."""
    slots, heads, _ = q.shape
    out = torch.empty_like(q)
    normalisers = q.new_empty(heads, slots, dtype=torch.float32)
    with torch.cuda.device_of(q):
        _output_tile[heads, len(of_queries)](
            *map(_in_tiles, (q, k, v, out)), normalisers, bounds, of_queries, **_sizes(q, k, of_queries), num_stages=3
        )
    return out, normalisers


def backward(
    slope: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor,
    of_queries: Tensor,
    of_keys: Tensor,
    out: Tensor,
    normalisers: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v, given the output's."""
    to_q, to_k, to_v = map(torch.empty_like, (q, k, v))
    baselines = torch.empty_like(normalisers)  # slope · out: the first kernel leaves them for the second
    shared = (*map(_in_tiles, (q, k, v, slope)), normalisers, baselines, bounds)
    with torch.cuda.device_of(q):
        _query_gradient_tile[q.shape[1], len(of_queries)](
            *shared, out, _in_tiles(to_q), of_queries, **_sizes(q, k, of_queries), num_stages=2
        )
        _key_gradient_tile[k.shape[1], len(of_keys)](
            *shared, _in_tiles(to_k), _in_tiles(to_v), of_keys, **_sizes(q, k, of_keys), num_stages=2
        )
    return to_q, to_k, to_v


def _in_tiles(x: Tensor) -> TensorDescriptor:
    """[tokens, heads, head size], of which a kernel reads or writes one head of a tile at a time."""
    return TensorDescriptor.from_tensor(x.flatten(1), [walks.TILE, x.shape[2]])


def _sizes(q: Tensor, k: Tensor, table: Tensor) -> dict[str, Any]:
    slots, heads, size = q.shape
    scale = math.log2(math.e) / math.sqrt(size)
    return {"width": table.shape[1], "slots": slots, "scale": scale, "group": heads // k.shape[1], "size": size}


@triton.jit
def _allows(bounds: tl.tensor, slots: int, query: tl.tensor, key: tl.tensor) -> tl.tensor:
    """`Visibility.allows`, whose four fields are the rows of `bounds`."""
    at = bounds + query
    in_context = (key >= tl.load(at)) & (key < tl.load(at + slots))
    in_block = (key >= tl.load(at + 2 * slots)) & (key < tl.load(at + 3 * slots))
    return in_context | in_block


@triton.jit
def _output_tile(
    all_q: tl.tensor_descriptor,
    all_k: tl.tensor_descriptor,
    all_v: tl.tensor_descriptor,
    all_out: tl.tensor_descriptor,
    normalisers: tl.tensor,
    bounds: tl.tensor,
    table: tl.tensor,
    width: int,
    slots: int,
    scale: float,
    group: tl.constexpr,
    size: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    walk = table + tl.program_id(1) * width
    first_query = tl.load(walk + OWN_TILE) * TILE
    queries = first_query + tl.arange(0, TILE)
    key_column = head // group * size
    q = all_q.load([first_query, head * size])
    out = tl.zeros([TILE, size], tl.float32)
    peak = tl.full([TILE], LOWEST_PEAK, tl.float32)
    total = tl.zeros([TILE], tl.float32)

    for first_key in range(tl.load(walk + WHOLE_FROM) * TILE, tl.load(walk + WHOLE_TO) * TILE, TILE):
        scores = tl.dot(q, all_k.load([first_key, key_column]).T)
        out, peak, total = _with_more_keys(out, peak, total, scores, scale, all_v.load([first_key, key_column]))
    for number in range(tl.load(walk + PARTIAL_COUNT)):
        first_key = tl.load(walk + PARTIALS + number) * TILE
        scores = tl.dot(q, all_k.load([first_key, key_column]).T)
        allowed = _allows(bounds, slots, queries[:, None], first_key + tl.arange(0, TILE)[None, :])
        scores = tl.where(allowed, scores, -float("inf"))
        out, peak, total = _with_more_keys(out, peak, total, scores, scale, all_v.load([first_key, key_column]))

    all_out.store([first_query, head * size], (out / total[:, None]).to(q.dtype))
    tl.store(normalisers + head * slots + queries, peak + tl.log2(total))


@triton.jit
def _with_more_keys(
    out: tl.tensor, peak: tl.tensor, total: tl.tensor, scores: tl.tensor, scale: float, v: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The online softmax: `out` and `total` are sums so far, of weights that are relative to the largest."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    fading = tl.exp2(peak - new_peak)
    total = total * fading + tl.sum(weights, 1)
    return tl.dot(weights.to(v.dtype), v, out * fading[:, None]), new_peak, total


@triton.jit
def _query_gradient_tile(
    all_q: tl.tensor_descriptor,
    all_k: tl.tensor_descriptor,
    all_v: tl.tensor_descriptor,
    all_slopes: tl.tensor_descriptor,
    normalisers: tl.tensor,
    baselines: tl.tensor,
    bounds: tl.tensor,
    all_out: tl.tensor,
    all_to_q: tl.tensor_descriptor,
    table: tl.tensor,
    width: int,
    slots: int,
    scale: float,
    group: tl.constexpr,
    size: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    walk = table + tl.program_id(1) * width
    first_query = tl.load(walk + OWN_TILE) * TILE
    queries = first_query + tl.arange(0, TILE)
    key_column = head // group * size
    q = all_q.load([first_query, head * size])
    slope = all_slopes.load([first_query, head * size])
    rows = queries.to(tl.int64) * tl.num_programs(0) + head
    out = tl.load(all_out + rows[:, None] * size + tl.arange(0, size)[None, :])
    baseline = tl.sum(out.to(tl.float32) * slope.to(tl.float32), 1)
    tl.store(baselines + head * slots + queries, baseline)
    normaliser = tl.load(normalisers + head * slots + queries)
    to_q = tl.zeros([TILE, size], tl.float32)

    for first_key in range(tl.load(walk + WHOLE_FROM) * TILE, tl.load(walk + WHOLE_TO) * TILE, TILE):
        k = all_k.load([first_key, key_column])
        v = all_v.load([first_key, key_column])
        _, to_scores = _weights_and_gradient(q, k, slope, v, normaliser[:, None], baseline[:, None], scale, None)
        to_q = tl.dot(to_scores, k, to_q)
    for number in range(tl.load(walk + PARTIAL_COUNT)):
        first_key = tl.load(walk + PARTIALS + number) * TILE
        k = all_k.load([first_key, key_column])
        v = all_v.load([first_key, key_column])
        rule = (bounds, slots, queries[:, None], first_key + tl.arange(0, TILE)[None, :])
        _, to_scores = _weights_and_gradient(q, k, slope, v, normaliser[:, None], baseline[:, None], scale, rule)
        to_q = tl.dot(to_scores, k, to_q)

    all_to_q.store([first_query, head * size], (to_q * (scale * LN_2)).to(q.dtype))


@triton.jit
def _key_gradient_tile(
    all_q: tl.tensor_descriptor,
    all_k: tl.tensor_descriptor,
    all_v: tl.tensor_descriptor,
    all_slopes: tl.tensor_descriptor,
    normalisers: tl.tensor,
    baselines: tl.tensor,
    bounds: tl.tensor,
    all_to_k: tl.tensor_descriptor,
    all_to_v: tl.tensor_descriptor,
    table: tl.tensor,
    width: int,
    slots: int,
    scale: float,
    group: tl.constexpr,
    size: tl.constexpr,
) -> None:
    """It visits each tile of queries once for every head that shares these keys. Scores are [keys, queries] here."""
    key_head = tl.program_id(0)
    walk = table + tl.program_id(1) * width
    first_key = tl.load(walk + OWN_TILE) * TILE
    keys = first_key + tl.arange(0, TILE)
    k = all_k.load([first_key, key_head * size])
    v = all_v.load([first_key, key_head * size])
    to_k = tl.zeros([TILE, size], tl.float32)
    to_v = tl.zeros([TILE, size], tl.float32)
    of_queries = (all_q, all_slopes, normalisers, baselines, slots)

    # Backwards, because a sample's walks all end at its last queries, and so read the same ones at the same time.
    whole_to = tl.load(walk + WHOLE_TO)
    for visit in range((whole_to - tl.load(walk + WHOLE_FROM)) * group):
        first_query = (whole_to - 1 - visit // group) * TILE
        head = key_head * group + visit % group
        to_k, to_v = _with_more_queries(to_k, to_v, k, v, of_queries, first_query, head, scale, None)
    for visit in range(tl.load(walk + PARTIAL_COUNT) * group):
        first_query = tl.load(walk + PARTIALS + visit // group) * TILE
        head = key_head * group + visit % group
        rule = (bounds, slots, first_query + tl.arange(0, TILE)[None, :], keys[:, None])
        to_k, to_v = _with_more_queries(to_k, to_v, k, v, of_queries, first_query, head, scale, rule)

    all_to_k.store([first_key, key_head * size], (to_k * (scale * LN_2)).to(k.dtype))
    all_to_v.store([first_key, key_head * size], to_v.to(v.dtype))


@triton.jit
def _with_more_queries(
    to_k: tl.tensor,
    to_v: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    of_queries: tl.tuple,
    first_query: int,
    head: int,
    scale: float,
    rule: tl.tuple,  # the arguments of `_allows`, or None for a whole tile
) -> tuple[tl.tensor, tl.tensor]:
    all_q, all_slopes, normalisers, baselines, slots = of_queries
    q = all_q.load([first_query, head * k.shape[1]])
    slope = all_slopes.load([first_query, head * k.shape[1]])
    places = head * slots + first_query + tl.arange(0, TILE)
    normaliser = tl.load(normalisers + places)[None, :]
    baseline = tl.load(baselines + places)[None, :]
    weights, to_scores = _weights_and_gradient(k, q, v, slope, normaliser, baseline, scale, rule)
    to_v = tl.dot(weights, slope, to_v)
    return tl.dot(to_scores, q, to_k), to_v


@triton.jit
def _weights_and_gradient(
    rows: tl.tensor,
    columns: tl.tensor,
    value_rows: tl.tensor,
    value_columns: tl.tensor,
    normaliser: tl.tensor,
    baseline: tl.tensor,
    scale: float,
    rule: tl.tuple,  # the arguments of `_allows`, or None for a whole tile
) -> tuple[tl.tensor, tl.tensor]:
    """The softmax's weights and the gradient of its input. It takes q, k, slope, v, or k, q, v, slope to transpose."""
    scores = tl.dot(rows, columns.T)
    to_weights = tl.dot(value_rows, value_columns.T)
    weights = tl.exp2(scores * scale - normaliser)
    if rule is not None:  # applied only now, or it would take up registers during the products
        weights = tl.where(_allows(*rule), weights, 0.0)
    return weights.to(rows.dtype), (weights * (to_weights - baseline)).to(rows.dtype)
