"""The command line as a whole."""

from support.commands import dflash, extract_command, train_command
from support.processes import finish, start

LIST_HEAVY_IMPORTS_AT_EXIT = """
import atexit, sys
atexit.register(lambda: print({"torch", "numpy", "transformers"} & set(sys.modules)))
"""


def test_help_imports_nothing_heavy():
    assert finish(start("train", "--help", script=LIST_HEAVY_IMPORTS_AT_EXIT)).endswith("set()\n")


def test_mistakes_get_their_cause_without_a_traceback(tmp_path, target, data, cache):
    extracting = extract_command(tmp_path / "cache", target, data)
    training = train_command(tmp_path / "run", cache)
    mistakes = {
        "is not a model": [*extracting, "--target", tmp_path],
        "Found no data": [*extracting, "--data", tmp_path / "none.jsonl"],
        "asks for GPU 99": [*extracting, "--devices", "99"],
        "Write it like 8TB": [*extracting, "--max-size", "huge"],
        "at least --max-length": [*extracting, "--shard-tokens", 100],
        "must be JSON": [*extracting, "--template-args", "thinking"],
        "KNOWN=YOURS": [*extracting, "--column", "problem"],
        "not a text encoding": [*extracting, "--encoding", "klingon"],
        "folder or an s3://": ["inspect", "ftp://cache"],
        "must be a local path": train_command("s3://bucket/run", cache),
        "There is no cache": train_command(tmp_path / "run", tmp_path / "nothing"),
        "--epochs or --steps": [*training, "--epochs", 1, "--steps", 1],
        "--block-size must be at least 2": [*training, "--block-size", 1],
        "needs GPUs": [*training, "--precision", "fp8"],
        "is a file": ["inspect", data],
    }
    for message, arguments in mistakes.items():
        result = dflash(*arguments)
        assert result.exit_code == 1, message
        assert message in result.stderr
        assert not result.stdout, message
    assert not list(tmp_path.iterdir())
