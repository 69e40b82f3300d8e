"""The parsers of a run's metrics and of a drafter's files, in the form of parsers.py."""

import json

from parsers import Parser, released, with_odd_values

from dflash_pipeline.train.model.architectures import config_from_json, empty_drafter
from dflash_pipeline.train.model.provenance import read_provenance
from dflash_pipeline.train.run.charts import Point, make_chart
from dflash_pipeline.train.run.metrics_file import drop_steps_after, read_metrics

OTHER_ARCHITECTURES = [{}, {"selector_rank": 8, "conv_kernel_size": 2, "conv_group_size": 16}, {"markov_rank": 8}]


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
    "drafter": Parser(read_odd_drafter, choices),
    "metrics": Parser(read_and_chart_metrics, lambda: [released("run/metrics.jsonl"), b'{"step":1,"loss":1e-9}\n']),
}
