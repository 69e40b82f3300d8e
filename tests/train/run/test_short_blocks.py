"""A run's first steps take blocks of half the size, and its sublayers may start at zero."""

import pytest
import safetensors.torch

from dflash_pipeline.api import UserError
from dflash_pipeline.train.compute.pack_pass import PackPass
from support.chats import read_rows
from support.commands import train_to
from support.runs import train_and_stop


@pytest.fixture
def shapes(monkeypatch):
    """Of every training pack with samples: its blocks, and their size."""
    seen = []
    call = PackPass.__call__

    def noting(self, pack, backward):
        if backward and pack.real_tokens:
            seen.append((len(pack.blocks.anchors), pack.block_size))
        return call(self, pack, backward)

    monkeypatch.setattr(PackPass, "__call__", noting)
    return seen


@pytest.mark.parametrize(("arch", "block_size", "short"), [("dflash", 8, (8, 4)), ("dflash2", 7, (9, 3))])
def test_the_first_steps_take_more_blocks_of_half_the_size(tmp_path, cache, shapes, arch, block_size, short):
    train_to(tmp_path, cache, steps=5, batch_packs=1, anchors=4, arch=arch, block_size=block_size)
    assert shapes == [short] * 3 + [(4, block_size)] * 2
    assert all(0 <= step["dead_slots"] < 0.5 for step in read_rows(tmp_path / "metrics.jsonl"))


def test_fine_tuning_and_the_smallest_blocks_have_none(tmp_path, cache, run, shapes):
    train_to(tmp_path / "tuned", cache, steps=2, batch_packs=1, init=run / "drafter")
    train_to(tmp_path / "small", cache, steps=2, batch_packs=1, block_size=3)
    assert [size for _, size in shapes] == [4, 4, 3, 3]
    with pytest.raises(UserError, match="--short-blocks needs a --block-size of at least 4"):
        train_to(tmp_path / "refused", cache, block_size=3, short_blocks=0.5)


def test_a_run_keeps_its_own_recipe_unless_the_command_gives_another(tmp_path, cache, shapes):
    own = {"short_blocks": 0.4, "momentum": 0.8, "head_gradient": "sparse"}
    train_and_stop(tmp_path, cache, after_step=1, steps=5, batch_packs=1, **own)
    with pytest.raises(UserError, match=r"head.gradient: was .?sparse"):
        train_to(tmp_path, cache, batch_packs=1, head_gradient="sampled")
    with pytest.raises(UserError, match=r"momentum: was 0\.8"):
        train_to(tmp_path, cache, batch_packs=1, momentum=0.9)
    shapes.clear()
    train_to(tmp_path, cache, batch_packs=1)
    assert [size for _, size in shapes] == [2, 4, 4, 4]


@pytest.mark.parametrize("initial_outputs", [None, "zero"])
def test_only_the_last_matrix_of_each_sublayer_starts_at_zero(tmp_path, cache, initial_outputs):
    train_to(tmp_path, cache, steps=0, draft_layers=1, initial_outputs=initial_outputs)
    weights = safetensors.torch.load_file(tmp_path / "drafter" / "model.safetensors")
    zero = {name for name, weight in weights.items() if not weight.any()}
    assert zero == ({"layers.0.self_attn.o_proj.weight", "layers.0.mlp.down_proj.weight"} if initial_outputs else set())
