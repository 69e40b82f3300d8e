import json
import re
import shlex

import pytest
import torch

from dflash_pipeline.api import UserError, doctor
from dflash_pipeline.cli.main import main
from dflash_pipeline.common.workers.devices import device_groups, parse_devices
from support import ROOT
from support.chats import chats, write_rows
from support.commands import dflash, extract_command, train_command
from support.processes import finish, start


def test_help_imports_nothing_heavy():
    script = "import atexit, sys; atexit.register(lambda: print({'torch', 'numpy', 'transformers'} & set(sys.modules)))"
    assert finish(start("train", "--help", script=script)).endswith("set()\n")


def test_the_readmes_commands_run_from_prompts_to_evaluation(tmp_path, target, monkeypatch):
    """As written, with the tiny target in place of the real one and a config that makes the job small."""
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "prompts.jsonl", [{"prompt": row["messages"][0]["content"]} for row in chats(20)])
    small = "[regenerate]\nmax-new-tokens = 20\n[train]\ndraft-layers = 1\nanchors = 8\n[eval]\nmax-new-tokens = 8\n"
    (tmp_path / "small.toml").write_text(small)
    lines = re.findall(
        r"^dflash ((?:regenerate|extract|train|eval) .*)", (ROOT / "README.md").read_text(), re.MULTILINE
    )
    results = {}
    for line in lines:
        arguments = [target if word.startswith("Qwen/") else word for word in shlex.split(line, comments=True)]
        result = dflash(*arguments, "--config", "small.toml", "--devices", "cpu", "--json")
        assert result.exit_code == 0, result.stderr
        results[arguments[0]] = json.loads(result.stdout)
    assert list(results) == ["regenerate", "extract", "train", "eval"]
    assert {"samples", "tokens", "rejected", "bytes", "codec", "layers"} < results["extract"].keys()
    assert results["extract"]["complete"] and results["eval"]["lossless"] and results["eval"]["acceptance_length"] >= 1


def test_the_docs_use_only_options_that_exist():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for name, rest in re.findall(r"dflash(?:_pipeline)? ([a-z]+) ((?:[^`\n]*\\\n)*[^`\n]*)", page.read_text()):
            known = {flag for option in main.commands[name].params for flag in option.opts + option.secondary_opts}
            assert set(re.findall(r"--[\w-]+", rest)) <= known | {"--help"}, (page, name)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.name)
def test_the_bundled_configs_are_valid(path, cache):
    assert dflash("inspect", cache, "--config", path).exit_code == 0  # any command checks every table


def test_flags_win_over_the_config(tmp_path, cache, target, data):
    config = (
        f'[extract]\ntarget = "{target}"\ndata = "{data}"\nlayers = [0, 2]\nmax_size = "1kB"\ndry-run = true\nlimit = 5'
    )
    (tmp_path / "job.toml").write_text(config)
    arguments = [
        "--config",
        tmp_path / "job.toml",
        "--cache",
        tmp_path / "cache",
        "--codec",
        "q4",
        "--limit",
        7,
        "--json",
    ]
    summary = json.loads(dflash("extract", *arguments).stdout)
    assert (summary["layers"], summary["codec"], summary["samples"], summary["complete"]) == ([0, 2], "q4", 7, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[train]\nblok-size = 4", "unknown key blok-size. Did you mean block-size?"),
        ("[trian]\nsteps = 4", "Did you mean train?"),
        ("steps = 4", "not the table of a command"),
        ("[train]\nsteps = 1.5", "not a valid integer"),
        ("[train", "TOML"),
    ],
)
def test_a_faulty_config_is_refused(tmp_path, text, message):
    (tmp_path / "job.toml").write_text(text)
    result = dflash("extract", "--config", tmp_path / "job.toml")
    assert result.exit_code == 1 and message in result.stderr


def test_mistakes_get_their_cause_without_a_traceback(tmp_path, target, data, cache):
    extracting, training = extract_command(tmp_path / "cache", target, data), train_command(tmp_path / "run", cache)
    mistakes = {
        "is not a model": [*extracting, "--target", tmp_path],
        "Found no data": [*extracting, "--data", tmp_path / "none.jsonl"],
        "asks for GPU 99": [*extracting, "--devices", "99"],
        "Write it like 8TB": [*extracting, "--max-size", "huge"],
        "at least --max-length": [*extracting, "--shard-tokens", 100],
        "must be JSON": [*extracting, "--template-args", "thinking"],
        "KNOWN=YOURS": [*extracting, "--column", "problem"],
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
        assert result.exit_code == 1 and message in result.stderr and not result.stdout, message
    assert not list(tmp_path.iterdir())


def test_devices(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert parse_devices("5-7") == parse_devices("5,6,7") == ["cuda:5", "cuda:6", "cuda:7"]
    assert len(parse_devices(None)) == 8 and parse_devices("cpu,cpu") == ["cpu", "cpu"]
    assert device_groups("0-3", 2) == [["cuda:0", "cuda:1"], ["cuda:2", "cuda:3"]]
    for spec in ("4-2", "0,0", "cpu,1", "", "8"):
        with pytest.raises(UserError):
            parse_devices(spec)


def test_the_doctor_probes_attention_and_says_when_it_is_wrong(monkeypatch):
    diagnosis = doctor(devices="cpu")
    assert diagnosis.ok and diagnosis.versions["torch"] == torch.__version__
    assert {"flash-linear-attention", "triton"} < diagnosis.kernels.keys()
    monkeypatch.setattr(
        "dflash_pipeline.train.compute.attention.Visibility.attend", lambda _, q, k, v: q + k.mean() + v.mean()
    )
    result = dflash("doctor", "--devices", "cpu")
    assert result.exit_code == 1 and "is WRONG" in result.stdout
