"""`dflash regenerate`: check the rows, claim the output, and have the target answer what it still lacks."""

from dataclasses import dataclass, replace
from pathlib import Path

from dflash_pipeline.common.data.reader import Reader
from dflash_pipeline.common.data.rejections import Rejection, review
from dflash_pipeline.common.data.resolve import load_template, open_reader
from dflash_pipeline.common.data.values import require_unicode
from dflash_pipeline.common.errors import RowError, UserError
from dflash_pipeline.common.target.config import load_config
from dflash_pipeline.common.target.decoder import Sampling
from dflash_pipeline.common.target.hub import portable_name
from dflash_pipeline.common.target.servers import ServerOptions, ServerPool
from dflash_pipeline.common.workers.devices import device_groups
from dflash_pipeline.common.workers.processes import run_workers
from dflash_pipeline.common.workers.ranks import launched

from .local_answers import answer_locally
from .output import Output
from .server_answers import ServerAnswers
from .settings import RegenerateSettings
from .task import Task


@dataclass(frozen=True)
class Regenerated:
    out: str
    rows: int
    rejected: int
    cut_off: int


def regenerate(settings: RegenerateSettings) -> Regenerated:
    """Writes a conversation for each row of the data, or for those that --out still lacks."""
    if launched():
        raise UserError(
            "`regenerate` does not run under torchrun. Use --server, or --skip and --limit on each machine."
        )
    target = str(settings.target)
    output = Output(Path(settings.out))
    reader = _without_own_output(open_reader(settings, load_template(settings), load_config(target).vocab_size), output)
    servers = ServerPool(_server_options(settings)) if settings.server else None
    groups = [] if servers else device_groups(settings.devices, settings.gpus_per_target)
    sampling = Sampling(settings.max_new_tokens, settings.temperature, settings.top_p)

    usable, unreadable = _check_rows(reader)
    all_rows = len(usable) + len(unreadable)
    review(unreadable, all_rows, reader.max_rejected)

    with output.exclusive(settings.defining(), reader.fingerprints() | {"target": portable_name(target)}):
        output.reset_rejections(unreadable)
        unfinished = sorted(usable - output.finished_rows())
        task = Task(reader, output, unfinished, sampling, settings.seed)
        with output.showing_progress(total=len(usable), start=len(usable) - len(unfinished)):
            if unfinished and servers:
                ServerAnswers(task, servers).answer_all()
            elif unfinished:
                run_workers(answer_locally, groups[: len(unfinished)], task, target, settings.batch_size)
        finished = output.finished_rows()
        rejections = output.rejections()
        if len(rejections) > len(unreadable):
            review(rejections, all_rows, reader.max_rejected)
        return Regenerated(str(output.path), len(finished), len(rejections), output.count_cut_off())


def _without_own_output(reader: Reader, output: Output) -> Reader:
    """When the command resumes, its output may lie in the folder that it reads."""
    if not output.state_path.exists():
        return reader
    others = [source for source in reader.sources if Path(source.name).resolve() != output.path.resolve()]
    return replace(reader, sources=others)


def _server_options(settings: RegenerateSettings) -> ServerOptions:
    return ServerOptions(
        urls=tuple(settings.server),
        model=settings.served_name or str(settings.target),
        concurrency=settings.concurrency,
        timeout=settings.timeout,
        retries=settings.retries,
        key_variable=settings.api_key_env,
    )


def _check_rows(reader: Reader) -> tuple[set[int], list[Rejection]]:
    """The numbers of the rows that can be put to the target, and why the others cannot."""
    usable = set()
    rejections = []
    for row in reader.rows():
        try:
            for message in reader.conversation(row).messages:
                require_unicode(message.content)
            usable.add(row.number)
        except RowError as error:
            rejections.append(reader.rejection(row, error))
    return usable, rejections
