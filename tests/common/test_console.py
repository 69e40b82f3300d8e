from types import SimpleNamespace

from dflash_pipeline.common import console


def test_the_time_left_leaves_out_warm_up(monkeypatch, capsys):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with console.show_progress("Training", 100, "steps", start=10) as progress:
        for now, done in [(3000, 11), (3058, 40)]:
            clock.now = now
            progress.update(done)
    assert capsys.readouterr().err.splitlines() == ["Training: 11/100 steps", "Training: 40/100 steps, 0:02:00 left"]
