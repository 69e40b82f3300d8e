"""A model's folder may hold code. It is never run, and the user is never asked whether it may be."""

import json
import shutil

import pytest

from dflash_pipeline.api import UserError
from support.commands import extract_to

OWN_CODE = {"model_type": "homemade", "auto_map": {"AutoConfig": "homemade.Config"}}


def test_a_models_own_code_is_neither_offered_nor_run(tmp_path, target, data, monkeypatch):
    model = shutil.copytree(target, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | OWN_CODE))
    (model / "homemade.py").write_text("raise SystemExit('it was run')")
    questions = []
    monkeypatch.setattr("builtins.input", lambda question: questions.append(question) or "no")
    with pytest.raises(UserError, match="custom code"):
        extract_to(tmp_path / "cache", model, data)
    assert not questions
