"""Requests to an S3 server that is overloaded, loses replies or refuses us."""

import math
import socket
import subprocess
import sys
import time
from email.utils import formatdate

import numpy as np
import pytest

from dflash_pipeline.api import UserError, inspect
from dflash_pipeline.common.storage.store import open_store, read_whole
from support.buckets import cut_off, refusal
from support.commands import extract_to
from support.results import files_of

CONTENT = np.random.default_rng(0).bytes(100_000)
FOREVER = 10**6


def read_range(store):
    buffer = np.zeros(len(CONTENT) - 10, np.uint8)
    list(store.read_into("a/file", 10, [[buffer]]))
    return buffer.tobytes()


OPERATIONS = {
    "stream": lambda store: read_whole(store, "a/file") == CONTENT,
    "read_into": lambda store: read_range(store) == CONTENT[10:],
    "exists": lambda store: store.exists("a/file"),
    "sizes": lambda store: store.sizes("a") == {"a/file": len(CONTENT)},
    "write": lambda store: store.write("b", iter([b"x", b"y"])) or read_whole(store, "b") == b"xy",
    "delete": lambda store: store.delete("a/file") or not store.exists("a/file"),
}


@pytest.fixture
def store(server):
    store = open_store(server.url)
    store.write("a/file", [CONTENT])
    server.requests.clear()
    return store


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_burst_of_503s_is_waited_out(server, store, waits, name):
    server.fail(4 if name == "sizes" else 16, refusal(503))  # obstore itself waits between a listing's requests
    assert OPERATIONS[name](store)
    assert waits


def test_an_extraction_outlasts_a_burst_of_503s(server, waits, cache, target, data):
    server.fail(11, refusal(503), when=lambda request: request.method == "PUT" and "features/c/1" in request.path)
    assert extract_to(server.url, target, data).complete
    store = open_store(server.url)
    assert {key: read_whole(store, key) for key in store.sizes()} == files_of(cache)


def test_an_outage_is_named_after_minutes_and_is_not_absence(server, store, waits, capsys):
    server.fail(FOREVER, refusal(503))
    with pytest.raises(UserError, match=r"(?s)503 Service Unavailable.*once the server is back"):
        store.exists("a/file")
    assert 300 < sum(waits) < 600
    assert "Trying again in" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("header", "seconds"),
    [(lambda: "120", 120), (lambda: formatdate(time.time() + 300, usegmt=True), 300), (lambda: "9" * 400, 600)],
    ids=["seconds", "date", "absurd"],
)
@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_honoured(server, store, waits, caplog, header, seconds, status):
    def busy_until_a_wait(request, serve):
        return serve() if waits else refusal(status, {"Retry-After": header()})(serve)

    server.trouble = busy_until_a_wait
    caplog.set_level("DEBUG")
    assert read_whole(store, "a/file") == CONTENT
    assert len(waits) == 1
    assert 0.9 * seconds < waits[0] <= math.ceil(1.25 * seconds)
    assert "dummy-key" not in caplog.text


@pytest.mark.parametrize("name", ["stream", "read_into", "sizes"])
def test_a_body_that_is_cut_off_is_asked_for_again(server, store, waits, name):
    server.fail(3, cut_off)
    assert OPERATIONS[name](store)
    assert len(server.requests) >= 4


def test_halves_of_two_versions_are_never_joined(server, store, waits):
    def cut_off_and_replace(serve):
        half = cut_off(serve)
        store.write("a/file", [CONTENT[::-1]])
        return half

    server.fail(1, cut_off_and_replace)
    try:
        assert read_whole(store, "a/file") == CONTENT[::-1]
    except UserError as error:  # if part of the old one had been handed over
        assert "changed while it was being read" in str(error)


def test_an_upload_in_parts_survives_a_part_that_keeps_failing(server, store, waits):
    data = CONTENT * 60
    server.fail(2, refusal(500), when=lambda request: request.args.get("partNumber") == "2")
    store.write("big", [data])
    assert read_whole(store, "big") == data
    assert len(waits) == 1


@pytest.mark.parametrize("name", OPERATIONS)
def test_wrong_keys_are_told_at_once(server, store, waits, name):
    server.fail(FOREVER, refusal(403))
    with pytest.raises(UserError, match="AWS_SECRET_ACCESS_KEY"):
        OPERATIONS[name](store)
    assert len(server.requests) == 1


def test_a_missing_bucket_is_not_a_missing_file(server, waits):
    store = open_store("s3://nowhere/cache")
    for name in ("stream", "read_into", "sizes", "write"):
        with pytest.raises(UserError, match="bucket exists"):
            OPERATIONS[name](store)
    assert not waits


def test_an_endpoint_that_never_answers_is_told_in_seconds(server, waits, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(UserError, match="AWS_ENDPOINT_URL"):
            inspect(server.url)
    assert sum(waits) < 3


def test_a_folders_names_are_those_directly_in_it(store):
    store.write("a/deeper/file", [b""])
    store.write("ab/other", [b""])
    assert store.names("a") == {"file", "deeper"}


def test_a_read_past_the_end_gives_the_files_size(store):
    versions = store.read_into("a/file", 2 * len(CONTENT), [[np.zeros(8, np.uint8)]])
    assert [version.size for version in versions] == [len(CONTENT)]


def test_a_forked_reader_is_told_to_spawn(server, store):
    program = """
import multiprocessing, sys
from dflash_pipeline.common.storage.store import open_store
store = open_store(sys.argv[1])
store.exists("a/file")
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.apply_async(store.exists, ["a/file"]).get(30)
"""
    result = subprocess.run([sys.executable, "-c", program, server.url], capture_output=True, text=True)
    assert 'multiprocessing_context="spawn"' in result.stderr
