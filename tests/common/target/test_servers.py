"""Servers that are busy, slow or talkative."""

import json
import logging
import time
from email.utils import formatdate
from itertools import chain, repeat
from urllib.parse import unquote

import pytest

from dflash_pipeline.api import UserError
from dflash_pipeline.common.storage import retries
from dflash_pipeline.common.target import servers
from support.chats import read_rows
from support.processes import free_port
from support.regenerating import regenerate_to, write_numbered_prompts
from support.results import files_of
from support.servers import answered, scripted_server

QUERY = "api_key=hush%2Bhush&v=1"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(servers, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(servers, "LONGEST_PAUSE_SECONDS", 0.001)


@pytest.fixture
def ask(tmp_path, target):
    def ask(server, rows=1, **options):
        prompts = write_numbered_prompts(tmp_path / "in.jsonl", rows)
        return regenerate_to(tmp_path / "out.jsonl", target, prompts, server=server, concurrency=1, **options)

    return ask


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_is_waited_for(ask, status):
    replies = iter([*[(status, "busy")] * 20, (502, "restarting"), answered()])
    with scripted_server(lambda _: next(replies)) as url:
        assert ask(url).rows == 1


@pytest.mark.parametrize(("status", "options", "tries"), [(502, {}, 6), (503, {"retries": 2}, 3)])
def test_other_failures_and_a_given_number_of_retries_get_no_more(ask, status, options, tries):
    with scripted_server(lambda _: (status, "no")) as url, pytest.raises(UserError, match=f"in {tries} tries"):
        ask(url, **options)


def test_patience_ends(ask, monkeypatch):
    monkeypatch.setattr(servers, "BUSY_PATIENCE_SECONDS", 0.2)
    with scripted_server(lambda _: (503, "busy")) as url, pytest.raises(UserError, match="HTTP 503"):
        ask(url)


@pytest.mark.parametrize("form", ["seconds", "date"])
def test_a_server_is_not_asked_before_its_retry_after(ask, form):
    opening_times = []

    def reply(_):
        if not opening_times:
            opening_times.append(int(time.time()) + 2 if form == "date" else time.time() + 1)
            return 429, "later", {"Retry-After": formatdate(opening_times[0], usegmt=True) if form == "date" else "1"}
        return answered() if time.time() >= opening_times[0] else (429, "too early")

    with scripted_server(reply) as url:
        assert ask(url, retries=1).rows == 1


@pytest.mark.parametrize("header", ["9" * 400, "Fri, 31 Dec 9999 23:59:59 GMT", "nan", "-5", "soon"])
def test_an_absurd_retry_after_is_bounded(ask, monkeypatch, header):
    monkeypatch.setattr(retries, "LONGEST_ASKED_WAIT", 0.01)
    replies = iter([(503, "later", {"Retry-After": header}), answered()])
    with scripted_server(lambda _: next(replies)) as url:
        assert ask(url).rows == 1


def test_the_others_do_the_work_of_a_resting_server(ask):
    asked = []

    def rest(request):
        asked.append(request)
        return 503, "later", {"Retry-After": "200"}

    with scripted_server(rest) as resting, scripted_server(lambda _: answered()) as working:
        assert ask([resting, working], rows=20).rows == 20
    assert len(asked) <= 2  # one from each thread, before either knew


@pytest.mark.parametrize("head", [b"HTTP/1.0 200 OK\r\n\r\n", b"HTTP/1.0 200 OK\r\nPadding: "], ids=["body", "header"])
def test_the_timeout_bounds_a_reply_that_drips(ask, head):
    def drip(_):
        yield head
        for _ in range(600):
            time.sleep(0.05)
            yield b" "
        yield b"\r\n\r\n" + json.dumps(answered()[1]).encode()

    with scripted_server(drip) as url, pytest.raises(UserError, match=r"no whole reply in 0\.3 seconds"):
        ask(url, timeout=0.3, retries=0)


@pytest.mark.parametrize(
    ("body", "message"), [(repeat(b" " * (1 << 20), 200), "over 16 MB"), ([b"[" * 100_000], "RecursionError")]
)
def test_a_huge_or_deep_reply_is_no_answer(ask, body, message):
    reply = chain([b"HTTP/1.0 200 OK\r\n\r\n"], body)
    with scripted_server(lambda _: reply) as url, pytest.raises(UserError, match=message):
        ask(url, retries=0)


@pytest.mark.parametrize("status", [400, 401, 503])
def test_a_key_in_the_url_reaches_only_the_server(tmp_path, ask, capsys, caplog, status):
    caplog.set_level(logging.INFO)
    paths = []

    def reply(request):
        paths.append(request.path)
        bare_key = unquote(request.path).partition("=")[2]
        return status, f"{request.path} has the bad key {bare_key}, and upstream refused sk-hush0123456789"

    with scripted_server(reply) as url, pytest.raises(UserError, match=f"HTTP {status}") as failure:
        ask(f"{url}/v1?{QUERY}", retries=0)
    assert paths == [f"/v1/chat/completions?{QUERY}"]
    assert "HTTP Request" in caplog.text
    assert "hush" not in f"{failure.value} {capsys.readouterr()} {caplog.text} {files_of(tmp_path)}"
    if status == 400:
        assert "bad key [key]" in read_rows(tmp_path / "out.jsonl.rejected.jsonl")[0]["reason"]


@pytest.mark.parametrize(
    "url", ["http://127.0.0.1:{}?hush-hush", "http://me:hush@127.0.0.1:{}", "htp://127.0.0.1:{}?key=hush"]
)
def test_a_url_that_does_not_work_is_not_shown_with_its_key(ask, url):
    with pytest.raises(UserError) as failure:
        ask(url.format(free_port()), retries=0)
    assert "hush" not in str(failure.value)
