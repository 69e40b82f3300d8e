import html

import pytest

from dflash_pipeline.api import UserError
from dflash_pipeline.train.run import report
from dflash_pipeline.train.run.trainer import Trainer
from support.commands import train_to
from support.processes import wait_until


def test_the_report_is_self_contained_and_keeps_users_text_as_text(tmp_path, cache):
    name = "<img src=x onerror=alert(1)>"
    train_to(tmp_path / name, cache, steps=3)
    page = (tmp_path / name / "report.html").read_text()
    assert name not in page and html.escape(name) in page
    assert page.count("<svg") == 6 and "vllm serve" in page and "<script" not in page and "href" not in page


def test_it_is_there_from_the_first_step_and_follows_the_run_to_its_error(tmp_path, cache, monkeypatch):
    path = tmp_path / "report.html"
    step = Trainer.step
    pages = []

    def looked_at(trainer, *arguments):
        pages.append(path.read_text())
        if len(pages) == 3:
            wait_until(lambda: "<b>2 / 9</b>" in path.read_text())
            raise UserError("<b>Trouble\x1b")
        return step(trainer, *arguments)

    monkeypatch.setattr(report, "REFRESH_SECONDS", 0.1)
    monkeypatch.setattr(report, "REST_FACTOR", 0)
    monkeypatch.setattr(Trainer, "step", looked_at)
    with pytest.raises(UserError, match="Trouble"):
        train_to(tmp_path, cache, steps=9)
    assert "<dd>running</dd>" in pages[0]
    page = path.read_text()
    assert "<dd>stopped</dd>" in page and "&lt;b&gt;Trouble\\x1b" in page and "http-equiv" not in page
    assert "Learning rate" in page and "Gradient norm" in page


def test_a_finished_runs_report_says_so(run):
    page = (run / "report.html").read_text()
    assert "<dd>done</dd>" in page and "20 of 20 steps" in page and "step 20, loss" in page
