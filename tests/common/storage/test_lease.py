"""The lock on a bucket."""

import pickle
import time

import pytest

from dflash_pipeline.api import UserError
from dflash_pipeline.common.storage import lease
from dflash_pipeline.common.storage.store import open_store, read_whole
from support.buckets import lost_reply, refusal
from support.processes import wait_until

RIVALS = b"the lease of another command"


def is_renewal(request):
    return request.method == "PUT" and "If-Match" in request.headers


def await_renewals(server, count):
    server.requests.clear()
    wait_until(lambda: sum(map(is_renewal, list(server.requests))) >= count)


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.1)


def test_a_live_lease_is_respected_and_a_dead_one_taken_over(server, brief, monkeypatch):
    store = open_store(server.url)
    with store.lock("lock", "busy"), monkeypatch.context() as patch:
        patch.setattr(lease, "time", type("Clock", (), {"sleep": lambda _: await_renewals(server, 2)}))
        with pytest.raises(UserError, match="busy"), open_store(server.url).lock("lock", "busy"):
            pass
    store.write("lock", [b"left by a killed process"])
    with store.lock("lock", "busy"):
        assert read_whole(store, "lock") != b"left by a killed process"
    assert read_whole(store, "lock") == b""


def test_a_lock_is_seen_from_outside_until_it_is_released_or_lapses(server, monkeypatch):
    store = open_store(server.url)
    assert not store.is_locked("lock")
    with open_store(server.url).lock("lock", "busy"):
        assert store.is_locked("lock")
    assert not store.is_locked("lock")
    store.write("lock", [b"left by a killed process"])
    monkeypatch.setattr(lease, "time", type("Clock", (), {"time": lambda: time.time() + 16}))
    assert not store.is_locked("lock")


def test_a_holder_and_its_workers_stop_writing_once_the_lease_is_anothers(server, brief, capsys):
    store = open_store(server.url)
    store.write("shard", [b"sound"])
    with pytest.raises(UserError, match="lost its lease"), store.lock("lock", "busy"):
        workers_store = pickle.loads(pickle.dumps(store))
        workers_store.write("record", [b"written in time"])
        wait_until(lambda: take_over(server) or "lost its lease" in capsys.readouterr().err)
        for holder in (store, workers_store):
            with pytest.raises(UserError, match="lost its lease"):
                holder.write("shard", [b"late"])
            with pytest.raises(UserError, match="lost its lease"):
                holder.delete("shard")
    assert read_whole(store, "shard") == b"sound"
    assert read_whole(store, "lock") == RIVALS


def take_over(server):
    open_store(server.url).write("lock", [RIVALS])


def test_a_renewal_does_not_overwrite_a_rival_that_came_just_before_it(server, brief):
    def take_over_first(serve):
        take_over(server)
        return serve()

    store = open_store(server.url)
    with pytest.raises(UserError, match="lost its lease"), store.lock("lock", "busy"):
        server.fail(1, take_over_first, when=is_renewal)
        wait_until(lambda: read_whole(store, "lock") == RIVALS)
    assert read_whole(store, "lock") == RIVALS


def test_a_write_that_was_backing_off_finds_that_the_lease_went_meanwhile(server, waits):
    def refuse_and_take_over(serve):
        take_over(server)
        return refusal(503)(serve)

    store = open_store(server.url)
    with pytest.raises(UserError, match="lost its lease"), store.lock("lock", "busy"):
        server.fail(1, refuse_and_take_over, when=lambda request: request.path.endswith("shard"))
        store.write("shard", [b"late"])
    assert not store.exists("shard")


@pytest.mark.parametrize("answer", [lost_reply, refusal(503)], ids=["lost replies", "outage"])
def test_a_lease_that_nobody_took_outlives_failed_renewals(server, brief, waits, answer):
    store = open_store(server.url)
    server.fail(1, answer, when=lambda request: request.method == "PUT")
    with store.lock("lock", "busy"):
        server.fail(8, answer, when=is_renewal)
        await_renewals(server, 10)
        store.write("shard", [b"sound"])
    assert read_whole(store, "shard") == b"sound"
    assert read_whole(store, "lock") == b""
