"""What every command on chat data takes."""

import pytest

from dflash_pipeline.api import ExtractSettings, TrainSettings, UserError
from dflash_pipeline.common.settings import DataSettings


def with_encoding(name):
    return DataSettings(target="unused", data="unused", encoding=name)


@pytest.mark.parametrize("name", ["klingon", "", "base64"])
def test_what_is_not_a_text_encoding_is_refused(name):
    with pytest.raises(UserError, match=f"--encoding '{name}' is not a text encoding"):
        with_encoding(name)


@pytest.mark.parametrize(("spelling", "usual"), [("UTF8", "utf-8"), ("Windows-1252", "cp1252")])
def test_another_spelling_of_an_encoding_is_no_change(spelling, usual):
    assert with_encoding(spelling).defining() == with_encoding(usual).defining()


def test_a_choice_that_may_be_left_open_is_checked_too():
    with pytest.raises(UserError, match=r"--codec must be one of bf16, .* not 'q6'"):
        ExtractSettings(target="unused", data="unused", cache="unused", codec="q6")
    with pytest.raises(UserError, match=r"--arch must be one of dflash, .* not 'eagle'"):
        TrainSettings(cache="unused", out="unused", arch="eagle")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": 10**30}, "--limit is out of range"),
        ({"skip": -(10**5000)}, "--skip is out of range"),
        ({"seed": 2**64}, "--seed is out of range"),
        ({"val_fraction": 10**400}, "--val-fraction is out of range"),
        ({"max_size": "9" * 400 + "TB"}, "Cannot read --max-size"),
        ({"limit": "5"}, "--limit must be a number, not str"),
        ({"layers": [1, 2]}, "--layers must be text, not list"),
        ({"column": [None]}, "--column must be text"),
        ({"like": "a\0b"}, "null character"),
    ],
)
def test_a_huge_number_or_a_wrong_type_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        ExtractSettings(target="unused", data="unused", cache="unused", **options)


def test_only_a_wait_may_be_endless():
    assert TrainSettings(cache="unused", out="unused", stall_timeout=float("inf")).stall_timeout > 1e300
    with pytest.raises(UserError, match="--lr is out of range"):
        TrainSettings(cache="unused", out="unused", lr=float("inf"))


@pytest.mark.parametrize("name", ["target", "data", "cache"])
def test_an_empty_path_is_not_taken_for_the_working_directory(name):
    with pytest.raises(UserError, match=f"--{name} is empty"):
        ExtractSettings(**{"target": "unused", "data": "unused", "cache": "unused", name: ""})
