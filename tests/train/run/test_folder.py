"""A run writes over nothing but its own files."""

import shutil

import pytest

from dflash_pipeline.api import UserError
from support.commands import train_to
from support.results import files_of
from support.runs import released_run, train_and_stop

USERS_FILES = {
    "report.html": "<h1>Sales</h1>",
    "config.toml": "[train]\nsteps = 3\n",
    "run.json": '{"version": 1, "identity": {}, "warmup_steps": 1, "steps": 3}',
    "status.json": '{"state": "mine"}',
    "metrics.jsonl": '{"step": 1}\n',
    "tensorboard/events": "mine",
    "drafter/training.json": "{}",
    "checkpoints/step-0000001/state.json": "{}",
}


@pytest.mark.parametrize("with_run_json", [False, True])
@pytest.mark.parametrize("name", USERS_FILES)
def test_a_folder_with_a_users_file_by_one_of_the_runs_names_is_refused(tmp_path, cache, name, with_run_json):
    for file in (name, "run.json") if with_run_json else (name,):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(USERS_FILES[file])
    before = files_of(tmp_path)
    with pytest.raises(UserError, match=f"not a run's folder.*{name.partition('/')[0]}"):
        train_to(tmp_path, cache, steps=1)
    assert files_of(tmp_path) == before


def test_what_a_user_has_put_in_a_runs_folder_stays_and_the_run_goes_on(tmp_path, cache, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    train_and_stop(tmp_path, cache, after_step=1, steps=2)
    edited = (tmp_path / "config.toml").read_text().replace("keep = 2", "keep = 9")
    theirs = {"config.toml": edited, "notes.txt": "mine"} | {n: USERS_FILES[n] for n in ("report.html", "status.json")}
    for name, text in theirs.items():
        (tmp_path / name).write_text(text)
    assert train_to(tmp_path, cache, steps=2).exported
    assert {name: (tmp_path / name).read_text() for name in theirs} == theirs
    assert capsys.readouterr().err.count("is left alone") == 3


def test_the_files_of_a_run_of_format_1_are_known_as_its_own(tmp_path, capsys):
    run, cache, options = released_run(tmp_path)
    shutil.copytree(tmp_path / "drafter", run / "drafter")
    train_to(run, cache, **options | {"steps": 5, "pick": "last"})
    assert "\nsteps = 5\n" in (run / "config.toml").read_text()
    assert "left alone" not in capsys.readouterr().err
    assert not {"model.safetensors.kept", "config.json.kept"} & files_of(run / "drafter").keys()
