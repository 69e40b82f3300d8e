"""`dflash regenerate`: check the rows, claim the output, and have the target answer what it still lacks."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from dflash_pipeline.common.data.reader import Reader
from dflash_pipeline.common.data.rejections import review
from dflash_pipeline.common.data.resolve import load_template, open_reader
from dflash_pipeline.common.errors import UserError
from dflash_pipeline.common.storage import files
from dflash_pipeline.common.target.config import load_config
from dflash_pipeline.common.target.decoder import Sampling
from dflash_pipeline.common.target.hub import commit_of, pinned, portable_name
from dflash_pipeline.common.target.servers import ServerOptions, ServerPool, chat_endpoint
from dflash_pipeline.common.target.weights import target_fingerprint
from dflash_pipeline.common.workers.devices import device_groups
from dflash_pipeline.common.workers.processes import run_workers
from dflash_pipeline.common.workers.ranks import launched

from .checked_rows import DATA_CHANGED, check_rows
from .local_answers import answer_locally
from .output import Output
from .server_answers import ServerAnswers
from .settings import RegenerateSettings
from .state import Origin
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
    target = pinned(str(settings.target), settings.revision)
    output = Output(Path(settings.out))
    reader = _without_own_output(open_reader(settings, load_template(settings), load_config(target).vocab_size), output)
    servers = _server_options(settings) if settings.server else None
    groups = [] if servers else device_groups(settings.devices, settings.gpus_per_target)
    sampling = Sampling(settings.max_new_tokens, settings.temperature, settings.top_p)

    fingerprints = reader.fingerprints()
    checked = check_rows(reader)
    reader.require_unchanged(fingerprints)
    all_rows = len(checked.checksums)
    review(checked.rejections, all_rows, reader.max_rejected)

    origin = Origin(settings.defining(), fingerprints | _model(settings, target), commit_of(target))
    with output.exclusive(origin) as (state, finished):
        output.reset_rejections(checked.rejections)
        unfinished = sorted(checked.usable - finished)
        task = Task(checked, output, unfinished, sampling, settings.seed)
        with output.showing_progress(total=len(checked.usable), start=len(checked.usable) - len(unfinished)):
            if unfinished and servers:
                with closing(ServerPool(servers, state.check_model)) as pool:
                    ServerAnswers(task, pool).answer_all()
            elif unfinished:
                run_workers(answer_locally, groups[: len(unfinished)], task, target, settings.batch_size)
        contents = output.tidied()
        if reader.fingerprints() != fingerprints:
            raise UserError(DATA_CHANGED)
        rejections = output.rejections()
        if len(rejections) > len(checked.rejections):
            review(rejections, all_rows, reader.max_rejected)
        return Regenerated(str(output.path), len(contents.places), len(rejections), contents.cut_off)


def _model(settings: RegenerateSettings, target: str) -> dict[str, str | None]:
    """What tells the model that answers from any other. A server's weights cannot be seen."""
    name = portable_name(target)
    if not settings.server:
        return {"target": name, "served_name": None, "weights": target_fingerprint(target)}
    is_default = settings.served_name in (None, "", settings.target, name)
    return {"target": name, "served_name": None if is_default else settings.served_name}


def _without_own_output(reader: Reader, output: Output) -> Reader:
    """When the command resumes, its output may lie in the folder that it reads."""
    if not files.exists(output.state_path):
        return reader
    others = [source for source in reader.sources if Path(source.name).resolve() != output.path.resolve()]
    return replace(reader, sources=others)


def _server_options(settings: RegenerateSettings) -> ServerOptions:
    return ServerOptions(
        urls=tuple(map(chat_endpoint, settings.server)),
        model=settings.served_name or str(settings.target),
        concurrency=settings.concurrency,
        timeout=settings.timeout,
        retries=settings.retries,
        key_variable=settings.api_key_env,
    )
