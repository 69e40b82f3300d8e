"""report.html: a run's curves, settings and serving commands on one page that needs nothing else."""

from collections import defaultdict
from dataclasses import dataclass

from dflash_pipeline.common.storage.files import write_atomic
from dflash_pipeline.train.model.engines import serving_commands
from dflash_pipeline.train.model.saved import RUNS_DRAFTER

from .charts import Point, make_chart
from .metrics import Figures, read_metrics
from .spec import RunSpec
from .templates import render

REPORT = "report.html"
MAX_POINTS = 400  # a longer curve is averaged down to this many
PLOTTED = ("loss", "val_loss", "acceptance_length", "val_acceptance_length", "tokens_per_second")


@dataclass
class _Stretch:
    steps: float = 0
    values: float = 0
    count: int = 0


class _Curve:
    """One figure, averaged over stretches of steps as it is read, so that a long run takes no more memory."""

    def __init__(self, stretch_steps: int) -> None:
        self.stretch_steps = stretch_steps
        self.sums: dict[int, _Stretch] = defaultdict(_Stretch)

    def add(self, step: int, value: float) -> None:
        stretch = self.sums[step // self.stretch_steps]
        stretch.steps += step
        stretch.values += value
        stretch.count += 1

    def points(self) -> list[Point]:
        return [Point(sums.steps / sums.count, sums.values / sums.count) for sums in self.sums.values()]


def write_report(spec: RunSpec) -> None:
    curves = {name: _Curve(spec.schedule.steps // MAX_POINTS + 1) for name in PLOTTED}
    latest: Figures = {}
    for figures in read_metrics(spec.out):
        latest |= figures
        for name, curve in curves.items():
            if figures.get(name) is not None:
                curve.add(figures["step"], figures[name])

    def with_validation(name: str) -> dict[str, list[Point]]:
        return {"training": curves[name].points(), "validation": curves[f"val_{name}"].points()}

    by_slot = [Point(slot, share) for slot, share in enumerate(latest.get("val_by_slot", []), 1)]
    charts = [
        make_chart("Loss", "step", with_validation("loss"), logarithmic=True),  # or the first steps flatten the rest
        make_chart("Acceptance length", "step", with_validation("acceptance_length")),
        make_chart("Tokens a second", "step", {"training": curves["tokens_per_second"].points()}),
        make_chart("Share of blocks accepted up to each slot", "slot", {"validation": by_slot}),
    ]
    run = spec.out.resolve()
    target = spec.description.target.name
    page = render(
        "report.html.jinja",
        name=run.name,
        target=target,
        steps=spec.schedule.steps,
        last=latest,
        charts=[chart for chart in charts if chart.series],
        settings=spec.description.options | {"warmup_steps": spec.schedule.warmup},
        commands=serving_commands(spec.drafter, target, str(run / RUNS_DRAFTER)),
    )
    write_atomic(spec.out / REPORT, [page])
