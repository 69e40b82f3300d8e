"""The options of `extract`."""

from dataclasses import fields
from typing import get_args

import pytest

from dflash_pipeline.api import ExtractSettings, FeatureCache, UserError
from dflash_pipeline.common.cache.codecs import CODECS, LEARNED
from dflash_pipeline.extract.settings import DEFAULT_CODEC
from support.commands import extract_to


def test_the_choices_of_codec_are_the_codecs():
    (codec,) = (setting for setting in fields(ExtractSettings) if setting.name == "codec")
    choices, _none = get_args(codec.type)
    assert get_args(choices) == (*CODECS, LEARNED)
    assert DEFAULT_CODEC in CODECS


def test_the_default_encoding_is_not_recorded(cache):
    """So the manifest is the one that a release without the option writes."""
    assert "encoding" not in FeatureCache.open(cache).manifest.settings


def test_another_encoding_is_recorded_and_must_be_given_again(tmp_path, target, data):
    extract_to(tmp_path, target, data, limit=5, encoding="Windows-1252")
    assert FeatureCache.open(tmp_path).manifest.settings["encoding"] == "cp1252"
    assert extract_to(tmp_path, target, data, limit=5, encoding="cp1252").complete
    with pytest.raises(UserError, match="encoding: was 'cp1252', now 'utf-8'"):
        extract_to(tmp_path, target, data, limit=5)
