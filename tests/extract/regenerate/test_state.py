"""The rows of one output all come from one model, and from one version of the data."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest

from dflash_pipeline.api import UserError
from support.chats import read_rows, write_rows
from support.regenerating import conversations_in, regenerate_to
from support.servers import answered, scripted_server


def state_of(out):
    return json.loads(Path(f"{out}.state.json").read_bytes())


def change_weights(target):
    weights = max(target.glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-2] + b"\1\1")


@pytest.mark.parametrize(("first", "second"), [("a", "b"), (None, "b"), ("a", None)])
def test_another_served_name_is_refused(out, target, prompts, server, first, second):
    regenerate_to(out, target, prompts, server=server, served_name=first, limit=2)
    with pytest.raises(UserError, match=f"served-name: was {first!r}, now {second!r}"):
        regenerate_to(out, target, prompts, server=server, served_name=second)
    assert regenerate_to(out, target, prompts, server=server, served_name=first).rows == 5


def test_a_pilot_in_process_may_go_on_with_a_server_of_the_target(out, target, prompts, server):
    regenerate_to(out, target, prompts, limit=1)
    assert regenerate_to(out, target, prompts, server=server, served_name=str(target)).rows == 5


def test_a_server_that_answers_as_another_model_is_refused(out, target, prompts):
    with scripted_server(lambda request: answered(model="a" if request.question < "3" else "b")) as url:
        for _ in range(2):  # while it runs, and when it resumes
            with pytest.raises(UserError, match="as the model b, but the other rows are from a"):
                regenerate_to(out, target, prompts, server=url, concurrency=1)
    assert len(read_rows(out)) == 3


def test_other_weights_in_the_same_folder_are_refused(tmp_path, out, target, prompts):
    target = shutil.copytree(target, tmp_path / "target")
    regenerate_to(out, target, prompts, limit=1)
    change_weights(target)
    with pytest.raises(UserError, match="weights: was"):
        regenerate_to(out, target, prompts)


def test_an_output_that_recorded_no_model_resumes_and_is_held_to_it_from_then_on(out, target, prompts, server):
    regenerate_to(out, target, prompts, server=server, served_name="a", limit=2)
    later_keys = ("served_name", "answered_by", "commit")
    released = {key: value for key, value in state_of(out).items() if key not in later_keys}
    Path(f"{out}.state.json").write_text(json.dumps(released))
    assert regenerate_to(out, target, prompts, server=server, served_name="a", limit=4).rows == 4
    with pytest.raises(UserError, match="served-name"):
        regenerate_to(out, target, prompts, server=server, served_name="b")


def test_a_hub_targets_commit_is_recorded_and_a_revision_pins_it(tmp_path, out, target, prompts, monkeypatch):
    old, new = (shutil.copytree(target, tmp_path / (digit * 40)) for digit in "12")
    change_weights(new)
    snapshots = {None: new, "v1": old, old.name: old, new.name: new}
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda _, revision, **options: snapshots[revision])
    name = "owner/regenerating"

    regenerate_to(tmp_path / "latest.jsonl", name, prompts, limit=1)
    assert state_of(tmp_path / "latest.jsonl")["commit"] == new.name
    regenerate_to(out, name, prompts, limit=1, revision="v1")
    assert (state_of(out)["target"], state_of(out)["commit"]) == (name, old.name)
    with pytest.raises(UserError, match=f"started with --revision {old.name}"):
        regenerate_to(out, name, prompts)
    assert regenerate_to(out, name, prompts, revision=old.name).rows == 5


@pytest.mark.parametrize("change", ["rewritten", "shortened", "lengthened"])
def test_no_row_is_answered_from_data_that_changed_meanwhile(tmp_path, out, target, change):
    first = write_rows(tmp_path / "a.jsonl", [{"prompt": "first"}])
    second = write_rows(tmp_path / "b.jsonl", [{"prompt": "old"}] * 2)
    as_it_was = second.read_text()
    changes = [{"rewritten": as_it_was.replace("old", "new"), "shortened": "", "lengthened": as_it_was * 2}[change]]

    def reply(_):
        if changes:
            second.write_text(changes.pop())
        return answered()

    with scripted_server(reply) as url:
        with pytest.raises(UserError, match="data changed"):
            regenerate_to(out, target, [first, second], server=url, concurrency=1)
        second.write_text(as_it_was)
        regenerate_to(out, target, [first, second], server=url)
    assert [question["content"] for question, _ in conversations_in(out)] == ["first", "old", "old"]
