"""`dflash status`, on caches and runs that are finished, stopped or neither."""

import json
import shutil
import tarfile

import pytest

from dflash_pipeline.api import UserError, inspect, status
from dflash_pipeline.common.storage.store import open_store
from support import ROOT
from support.buckets import refusal, s3_server
from support.commands import dflash, extract_to
from support.processes import finish, start
from support.results import files_of, flip_bit


def test_a_finished_cache_and_run(cache, run):
    before = files_of(cache), files_of(run)
    result = dflash("status", cache, run, "--json")
    assert result.exit_code == 0
    of_cache, of_run = json.loads(result.stdout)["statuses"]
    tokens = inspect(cache).tokens
    assert of_cache.items() >= {"kind": "cache", "state": "done", "done": tokens, "total": tokens}.items()
    assert of_cache["bytes"] == pytest.approx(inspect(cache).bytes, rel=0.05)
    assert of_run.items() >= {"kind": "run", "state": "done", "done": 20, "total": 20, "error": None}.items()
    assert of_run["validation"]["step"] == 20
    assert (files_of(cache), files_of(run)) == before


def test_the_caches_and_the_stopped_run_of_the_first_release(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    next((tmp_path / "q4/meta/done").glob("features.*")).unlink()
    done, unfinished, run = status([tmp_path / name for name in ("q8", "q4", "run")]).statuses
    assert (done.state, done.done) == ("done", inspect(tmp_path / "q8").tokens)
    assert unfinished.state == "stopped" and unfinished.done < unfinished.total
    assert (run.state, run.done, run.total) == ("stopped", 2, 4)


def test_it_imports_nothing_heavy(cache, run):
    heavy = "{'torch', 'transformers', 'datasets', 'zarr', 'pyarrow'}"
    script = f"import atexit, sys; atexit.register(lambda: print({heavy} & set(sys.modules)))"
    printed = finish(start("status", cache, run, script=script))
    assert "20 of 20 steps (100%)" in printed
    assert printed.endswith("set()\n")


def test_a_bad_path_hides_no_other(tmp_path, cache, data):
    damaged = shutil.copytree(cache, tmp_path / "damaged")
    flip_bit(damaged / "zarr.json")
    causes = {
        tmp_path / "nowhere": "does not exist",
        data: "is a file",
        tmp_path: "neither a cache nor a run",
        damaged: "is damaged",
        "gs://bucket": "a folder or an s3:// URL",
    }
    result = dflash("status", *causes, cache)
    assert result.exit_code == 1
    assert "done" in result.stdout
    unreadable = status(list(causes)).unreadable
    for path, cause in causes.items():
        assert cause in unreadable[str(path)]
        assert cause in result.stderr
    assert not (tmp_path / "nowhere").exists()


def test_a_cache_in_a_bucket_from_its_failure_to_its_end(target, data):
    with s3_server("status") as server:
        assert "There is no cache" in status(server.url).unreadable[server.url]
        server.fail(1, refusal(403), when=lambda request: request.method == "PUT" and "features/c/2" in request.path)
        with pytest.raises(UserError, match="403"):
            extract_to(server.url, target, data)
        (stopped,) = status(server.url).statuses
        assert stopped.state == "stopped"
        assert 0 < stopped.done < stopped.total
        assert "403 Forbidden" in stopped.error

        with open_store(server.url).lock("meta/lock", "busy"):
            assert status(server.url).statuses[0].state == "running"
        extract_to(server.url, target, data)
        (done,) = status(server.url).statuses
        assert (done.state, done.error) == ("done", None)

        server.fail(1000, refusal(503, {"Retry-After": "600"}))
        server.requests.clear()
        assert "503" in status(server.url).unreadable[server.url]
        assert len(server.requests) == 2
