"""How long the two stages take side by side."""

from dataclasses import replace

import pytest

from dflash_pipeline.cli.job.forecast.timeline import Work, together
from dflash_pipeline.cli.job.handover import RESTART_SECONDS

NO_OVERHEAD = dict.fromkeys(["planning", "preparing", "launching", "warming", "exporting", "pool_share"], 0)
WORK = Work(**NO_OVERHEAD, filling=2000, rolling_share=0, step=1, step_alone=0.25, steps=3000, steps_per_epoch=1000)


@pytest.mark.parametrize(
    ("changes", "total", "waiting"),
    [
        ({}, 2000 + RESTART_SECONDS + 2000 / 4, "train"),  # only the first epoch can overlap
        ({"filling": 400}, 400 + RESTART_SECONDS + 2600 / 4, None),
        ({"steps": 1100}, 2000 + 100, "train"),  # too little is left to move
        ({"steps": 100}, 2000, "train"),  # the cache is still finished
        ({"rolling_share": 0.75}, 2000 + 2 * 1500, "train"),
        ({"rolling_share": 0.5, "filling": 400}, 3000, "extract"),
    ],
)
def test_the_slower_stage_sets_the_pace(changes, total, waiting):
    timeline = together(replace(WORK, **changes), take_turns=False)
    assert timeline.total == pytest.approx(total)
    assert timeline.waiting == waiting
