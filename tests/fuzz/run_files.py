"""The parsers of a run's and a drafter's files, in the form of parsers.py."""

import json
import tarfile
from contextlib import suppress
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

from parsers import Parser, with_odd_values

from dflash_pipeline.train.model.architectures import config_from_json, empty_drafter
from dflash_pipeline.train.model.provenance import read_provenance
from dflash_pipeline.train.run.charts import Point, make_chart
from dflash_pipeline.train.run.checkpoints import parse_state
from dflash_pipeline.train.run.divergence import divergence
from dflash_pipeline.train.run.folder import require_run_or_room
from dflash_pipeline.train.run.metrics_file import drop_steps_after, read_metrics
from dflash_pipeline.train.run.seals import sealed_json
from dflash_pipeline.train.run.status import run_status
from support import ROOT

STATE = "run/checkpoints/step-0000002/state.json"
OTHER_ARCHITECTURES = [{}, {"selector_rank": 8, "conv_kernel_size": 2, "conv_group_size": 16}, {"markov_rank": 8}]


@cache
def released(name):
    with tarfile.open(ROOT / "tests/fixtures/format-1.tar.xz") as archive:
        return archive.extractfile(f"./{name}").read()


def read_run_with(name, data, folder):
    """A run of format 1, with `data` in place of one of its files."""
    for file in (STATE, "run/run.json"):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(data if file == name else released(file))
    require_run_or_room(folder / "run")
    run_status(folder / "run")


def read_odd_state(data, folder):
    """With a right checksum, which changed bytes would never have."""
    state = asdict(parse_state(released(STATE), Path()))
    state["inputs"] = {"caches": [{"identity": "a", "calibration": "b"}], "init": None, "separates_prompts": True}
    sealed = sealed_json(with_odd_values(state, data))
    read_run_with(STATE, sealed, folder)
    with suppress(ValueError):
        divergence(parse_state(sealed, folder))


def read_odd_drafter(data, folder):
    config = json.loads(released("drafter/config.json")) | OTHER_ARCHITECTURES[sum(data[:1]) % 3]
    provenance = json.loads(released("drafter/training.json"))
    (folder / "training.json").write_text(json.dumps(with_odd_values(provenance, data)))
    read_provenance(folder)
    empty_drafter(config_from_json(with_odd_values(config, data[1:])))


def read_and_chart_metrics(data, folder):
    (folder / "metrics.jsonl").write_bytes(data)
    points = [Point(figures["step"], figures["loss"]) for figures in read_metrics(folder) if figures.get("loss")]
    for logarithmic in (False, True):
        make_chart("", "", {"training": points}, logarithmic)
    drop_steps_after(folder, 1)


def choices():
    return [bytes([number] * 12) for number in range(3)]


RUN_PARSERS = {
    "state": Parser(partial(read_run_with, STATE), lambda: [released(STATE)]),
    "state-values": Parser(read_odd_state, choices),
    "run": Parser(partial(read_run_with, "run/run.json"), lambda: [released("run/run.json")]),
    "drafter": Parser(read_odd_drafter, choices),
    "metrics": Parser(read_and_chart_metrics, lambda: [released("run/metrics.jsonl"), b'{"step":1,"loss":1e-9}\n']),
}
