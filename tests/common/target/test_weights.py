import shutil

import pytest
import safetensors.torch

from dflash_pipeline.api import UserError
from support.commands import extract_to


def test_a_target_that_lacks_tensors_is_refused(tmp_path, target, data):
    broken = shutil.copytree(target, tmp_path / "broken")
    last_file = max(broken.glob("*.safetensors"))
    tensors = safetensors.torch.load_file(last_file)
    del tensors[next(iter(tensors))]
    safetensors.torch.save_file(tensors, last_file, {"format": "pt"})
    with pytest.raises(UserError, match="lacks 1 of its tensors"):
        extract_to(tmp_path / "cache", broken, data)
