"""A model's folder may hold code. It is never run, and the user is never asked whether it may be."""

import json
import shutil
from contextlib import suppress

import pytest

from dflash_pipeline.api import UserError
from support.commands import extract_to

OWN_CODE = {
    "config.json": {"model_type": "homemade", "auto_map": {"AutoConfig": "homemade.Config"}},
    "tokenizer_config.json": {
        "tokenizer_class": "Homemade",
        "auto_map": {"AutoTokenizer": ["homemade.Homemade", None]},
    },
}


@pytest.mark.parametrize("name", OWN_CODE)
def test_a_models_own_code_is_neither_offered_nor_run(tmp_path, target, data, monkeypatch, name):
    model = shutil.copytree(target, tmp_path / "model")
    (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | OWN_CODE[name]))
    (model / "homemade.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    questions = []
    monkeypatch.setattr("builtins.input", lambda question: questions.append(question) or "no")
    with suppress(UserError):
        extract_to(tmp_path / "cache", model, data, dry_run=True)
    assert not questions
    assert not (tmp_path / "ran").exists()
