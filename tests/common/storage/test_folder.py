import pytest

from dflash_pipeline.api import UserError, inspect


def test_a_path_through_a_file_is_explained(data):
    with pytest.raises(UserError, match="Not a directory"):
        inspect(data / "cache")
