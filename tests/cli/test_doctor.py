import torch

from dflash_pipeline.api import doctor
from support.commands import dflash


def test_the_doctor_finds_a_sound_machine_sound():
    diagnosis = doctor(devices="cpu")
    assert diagnosis.ok
    assert diagnosis.versions["torch"] == torch.__version__
    assert {"flash-linear-attention", "triton"} < diagnosis.kernels.keys()


def test_the_doctor_names_our_own_attention_if_that_is_what_is_wrong(monkeypatch):
    monkeypatch.setattr("dflash_pipeline.cli.probes.attention.has_kernels", lambda *_: True)
    monkeypatch.setattr("dflash_pipeline.cli.probes.attention.attention_error", lambda _, own_kernels: own_kernels / 2)
    diagnosis = doctor(devices="cpu")
    assert not diagnosis.ok
    assert "SDPA works" in diagnosis.devices["cpu"] and "our own attention is WRONG" in diagnosis.devices["cpu"]


def test_the_doctor_probes_attention_and_says_when_it_is_wrong(monkeypatch):
    def wrong_attention(_visibility, queries, keys, values):
        return queries + keys.mean() + values.mean()

    monkeypatch.setattr("dflash_pipeline.train.compute.attention.Visibility.attend", wrong_attention)
    result = dflash("doctor", "--devices", "cpu")
    assert result.exit_code == 1
    assert "is WRONG" in result.stdout
