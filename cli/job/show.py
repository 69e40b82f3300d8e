"""A job's result or forecast, as text for people."""

import json
from collections.abc import Iterator

import click

from dflash_pipeline.common.printable import printable

from .. import show
from .command import JobResult
from .forecast.results import DiskForecast, JobForecast, Remedy, StageForecast
from .forecast.units import duration, size_of
from .layout import as_option


def job(result: JobResult) -> None:
    if result.forecast:
        _forecast(result.forecast)
    if result.regenerate:
        show.regenerated(result.regenerate)
        click.echo()
    if result.extract and result.train:
        show.cache(result.extract)
        click.echo()
        show.trained(result.train)
    if result.eval:
        click.echo()
        show.evaluation(result.eval)


def _forecast(forecast: JobForecast) -> None:
    show.table([("Stage", "Devices", "Time", "GPU memory", "Host memory"), *map(_stage_line, forecast.stages)])
    click.echo()
    whole = f"{duration(forecast.hours)} for {forecast.tokens:,} tokens and {forecast.steps:,} steps"
    show.table([("In all", whole), *map(_disk_line, forecast.disks)])
    click.echo()
    for line in [*forecast.notes, "", *_verdict(forecast)]:
        click.echo(printable(line))


def _stage_line(stage: StageForecast) -> show.Line:
    def marked(name: str, text: str) -> str:
        return f"{text} ({'timed' if name in stage.timed else 'computed'})"

    gpu = marked("gpu_bytes", size_of(stage.gpu_bytes)) if stage.gpu_bytes else "none"
    host = marked("host_bytes", size_of(stage.host_bytes))
    return stage.stage, as_option(stage.devices) or "servers", marked("hours", duration(stage.hours)), gpu, host


def _disk_line(disk: DiskForecast) -> show.Line:
    parts = ", ".join(f"{name} {size_of(size)}" for name, size in disk.parts.items())
    room = "" if disk.room_bytes is None else f", which has room for {size_of(disk.room_bytes)}"
    return "Disk", f"{size_of(disk.bytes)} (computed) at {disk.path}{room}: {parts}"


def _verdict(forecast: JobForecast) -> Iterator[str]:
    if forecast.fits:
        yield "The job fits."
    for problem in forecast.problems:
        remedies = [remedy for remedy in forecast.remedies if remedy.problem == problem]
        yield f"The job does not fit: {problem}{' Any one of these would do:' if remedies else ''}"
        yield from map(_remedy_line, remedies)


def _remedy_line(remedy: Remedy) -> str:
    settings = ", ".join(f"{key} = {json.dumps(value)}" for key, value in remedy.settings.items())
    return f"  [{remedy.table}] {settings} takes {size_of(remedy.bytes)}. It gives up {remedy.gives_up}."
