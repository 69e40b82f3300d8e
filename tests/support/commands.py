"""The commands at a size that takes a moment: as functions, as argument lists, and through the command line."""

from click.testing import CliRunner

from dflash_pipeline.api import ExtractSettings, TrainSettings, extract, train
from dflash_pipeline.cli.main import main
from dflash_pipeline.common.settings import flag

TINY_CACHE = {"max_length": 256, "shard_tokens": 256, "val_fraction": 0.1}
TINY_RUN = {"draft_layers": 2, "block_size": 4, "pack_tokens": 128, "anchors": 16, "batch_packs": 3, "devices": "cpu"}


def extract_to(cache, target, data, **options):
    return extract(ExtractSettings(target=target, data=data, cache=cache, **TINY_CACHE | {"devices": "cpu"} | options))


def extract_command(cache, target, data):
    return ["extract", "--target", target, "--data", data, "--cache", cache, *_flags(TINY_CACHE)]


def train_to(out, cache, **options):
    return train(TrainSettings(cache=cache, out=out, **TINY_RUN | options))


def train_command(out, cache, **options):
    return ["train", "--cache", cache, "--out", out, *_flags(TINY_RUN | options)]


def dflash(*arguments):
    """Runs the command in this process. An exception that would be a traceback is raised."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def _flags(options):
    arguments = []
    for name, value in options.items():
        arguments.append(flag(name))
        if value is not True:
            arguments.append(value)
    return arguments
