"""What each codec declares."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash_pipeline.common.cache.codecs import CODECS, FeatureShape, learned_codec
from support.properties import quick

# Every real target's hidden size is a multiple of 8.
SHAPES = st.builds(FeatureShape, taps=st.integers(1, 12), hidden=st.integers(8, 2048).map(lambda n: 8 * n))


@pytest.mark.parametrize(("name", "ratio", "bands"), [("q8", 2, 5), ("q4", 4, 5), ("q2", 8, 15), ("pca", 16, 3)])
def test_sizes_at_the_reference_shape(name, ratio, bands):
    shape = FeatureShape(taps=5, hidden=5120)
    bf16_bytes = 2 * shape.width
    scale_bytes = 4 * bands
    assert CODECS[name].encoded_bytes(shape) == bf16_bytes / ratio + scale_bytes


@pytest.mark.parametrize(("bits", "ratio"), [(0.5, 32), (0.25, 64)])
def test_the_learned_codecs_sizes_at_the_reference_shape(bits, ratio):
    shape = FeatureShape(taps=5, hidden=5120)
    scale_bytes = 2 * 6
    assert learned_codec(bits).encoded_bytes(shape) == 2 * shape.width / ratio + scale_bytes


@quick
@given(SHAPES)
def test_each_codec_is_smaller_than_the_one_before(shape):
    sizes = [codec.encoded_bytes(shape) for codec in CODECS.values()]
    assert sizes == sorted(set(sizes), reverse=True)


@pytest.mark.parametrize("name", ["q8", "q4", "q2", "pca"])
@quick
@given(SHAPES)
def test_bands_fill_whole_bytes_and_keep_every_direction_unless_the_codec_says_so(name, shape):
    codec = CODECS[name]
    bands = codec.bands(shape)
    for band in bands:
        assert band.directions > 0
        assert band.directions * band.bits == 8 * band.code_bytes
    directions = sum(band.directions for band in bands)
    assert directions <= shape.width
    assert (directions < shape.width) == codec.drops_directions
