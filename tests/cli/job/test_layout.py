"""Which devices the stages get."""

import pytest
import torch

from dflash_pipeline.api import ExtractSettings, JobSettings, TrainSettings
from dflash_pipeline.cli.job.layout import as_option, lay_out


@pytest.mark.parametrize(
    ("gpus", "extract", "train", "rolling", "expected"),
    [
        (8, "0-4", "5-7", None, "0,1,2,3,4 with 5,6,7, then 0,1,2,3,4,5,6,7"),
        (4, "0-2", None, None, "0,1,2 with 3, then 0,1,2,3"),
        (4, None, "0", None, "1,2,3 with 0, then 0,1,2,3"),
        (2, None, None, None, "0,1 before 0,1"),
        (3, "0,1", "1,2", None, "0,1 before 0,1,2"),
        (1, "0", "0", None, "0 before 0"),
        (0, None, None, None, "cpu before cpu"),
        (0, "cpu", "cpu", None, "cpu with cpu, then cpu,cpu"),
        (1, "cpu", "0", None, "cpu with 0, then 0"),
        (1, None, None, "1TB", "0 with 0, then 0"),
        (8, None, None, "1TB", "0,1,2,3,4 with 5,6,7, then 0,1,2,3,4,5,6,7"),
    ],
)
def test_stages_work_together_on_devices_of_their_own(monkeypatch, gpus, extract, train, rolling, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    extraction = ExtractSettings(target="target", data="data", cache="cache", devices=extract, rolling=rolling)
    layout = lay_out(JobSettings(extract=extraction, train=TrainSettings(cache="cache", out="run", devices=train)))
    order = f"with {as_option(layout.train)}, then" if layout.together else "before"
    assert f"{as_option(layout.extract)} {order} {as_option(layout.train_alone)}" == expected
