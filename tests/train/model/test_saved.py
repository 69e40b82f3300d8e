import json
import shutil

import pytest

from dflash_pipeline.api import UserError
from dflash_pipeline.train.model.saved import SavedDrafter


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 1, "layer_types": None}, "no such tensor"),
        ({"draft_vocab_size": 100}, "draft_vocab_size"),
    ],
)
def test_a_drafter_that_would_load_wrongly_is_refused(tmp_path, run, change, message):
    config = shutil.copytree(run / "drafter", tmp_path / "drafter") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=message):
        SavedDrafter.open(config.parent)
