"""Fuzzes one parser with atheris: `python tests/fuzz/run.py NAME [SECONDS]`. A finding is saved as ./crash-*."""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1]))
with atheris.instrument_imports(include=["dflash_pipeline"]):
    from parsers import PARSERS
    from run_files import RUN_PARSERS

    from dflash_pipeline.common.errors import RowError, UserError


def main(name, seconds="120"):
    parser = (PARSERS | RUN_PARSERS)[name]
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus")
        corpus.mkdir()
        for number, seed in enumerate(parser.seeds()):
            (corpus / str(number)).write_bytes(seed)

        def try_one(data):
            with suppress(UserError, RowError):  # any other exception would reach the user as a traceback
                parser.parse(data, Path(scratch))

        limits = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=3000", "-max_len=16384"]
        atheris.Setup([sys.argv[0], str(corpus), *limits], try_one)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
