"""Answers from servers on loopback, which do as each test scripts them."""

import threading
import time

import pytest

from dflash_pipeline.api import UserError
from dflash_pipeline.common.target import servers
from support.chats import read_rows
from support.processes import free_port
from support.regenerating import conversations_in, regenerate_to, write_numbered_prompts
from support.results import files_of
from support.servers import answered, scripted_server
from support.targets import template_source

KEY = "secret-test-key"


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def test_servers_are_shared_retried_and_never_overloaded(tmp_path, out, target, monkeypatch):
    monkeypatch.setattr(servers, "FIRST_PAUSE_SECONDS", 0.01)
    troubles = {  # the first replies to some questions
        "1": [(429, f"refused {KEY}"), (503, f"refused {KEY}")],
        "2": [(200, {})],
        "3": [(400, f"refused {KEY}")],
    }
    room = threading.Semaphore(2)
    requests = []
    had_room = []

    def reply(request):
        requests.append(request)
        had_room.append(room.acquire(blocking=False))
        time.sleep(0.02)
        room.release()
        if troubles.get(request.question):
            return troubles[request.question].pop(0)
        calls = [{"id": "1", "function": {"name": "weather", "arguments": '{"days": 2}'}}]
        return answered(reasoning="Hm.", tool_calls=calls)

    prompts = write_numbered_prompts(tmp_path / "in.jsonl", 12)
    dead_url = f"http://127.0.0.1:{free_port()}"
    with scripted_server(reply) as url:
        options = {"server": [dead_url, url], "concurrency": 2, "template_args": '{"enable_thinking": true}'}
        result = regenerate_to(out, target, prompts, **options)

    assert [row["row"] for row in read_rows(out)] == [0, 1, 2, *range(4, 12)]
    assert result.rejected == 1
    assert "HTTP 400" in read_rows(tmp_path / "out.jsonl.rejected.jsonl")[0]["reason"]
    _, answer = conversations_in(out)[0]
    assert answer["reasoning_content"] == "Hm."
    assert answer["tool_calls"][0]["function"] == {"name": "weather", "arguments": {"days": 2}}
    assert all(had_room)
    for request in requests:
        assert request.path == "/v1/chat/completions"
        assert request.authorization == f"Bearer {KEY}"
        assert request.body["chat_template_kwargs"] == {"enable_thinking": True}
    assert not any(KEY.encode() in content for content in files_of(tmp_path).values())


@pytest.mark.parametrize(("trouble", "message"), [("refuses", "Check --server"), ("hangs", "Timeout")])
def test_a_failing_server_stops_the_command_and_the_same_one_resumes(tmp_path, out, target, trouble, message):
    mended = threading.Event()
    asked = []

    def reply(request):
        asked.append(request.question)
        if request.question == "3" and not mended.is_set():
            if trouble == "refuses":
                return 401, request.authorization
            mended.wait(60)
        return answered()

    prompts = write_numbered_prompts(tmp_path / "in.jsonl", 5)
    with scripted_server(reply) as url:
        options = {"server": url, "concurrency": 1, "retries": 0, "timeout": 3}
        with pytest.raises(UserError, match=message) as failure:
            regenerate_to(out, target, prompts, **options)
        mended.set()
        assert regenerate_to(out, target, prompts, **options).rows == 5
    assert asked == ["0", "1", "2", "3", "3", "4"]
    assert KEY not in str(failure.value)


def test_a_row_that_breaks_a_sound_server_is_rejected_and_a_broken_server_stops_the_command(tmp_path, out, target):
    probe = "Hello"  # what the command asks to find out whether a server is sound
    failing = {"2", probe}

    def reply(request):
        if request.question in failing:
            return 500, "oops"
        return answered()

    prompts = write_numbered_prompts(tmp_path / "in.jsonl", 6)
    with scripted_server(reply) as url:
        options = {"server": url, "concurrency": 1, "retries": 0}
        with pytest.raises(UserError, match="HTTP 500"):
            regenerate_to(out, target, prompts, **options)
        failing.remove(probe)
        result = regenerate_to(out, target, prompts, **options)
    assert result.rows == 5
    assert result.rejected == 1


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (answered(content="Yes."), {"content": "Yes."}),
        (answered(content="Hm.\n</think>\n\nYes."), {"content": "Yes.", "reasoning_content": "Hm."}),
        (answered("length", content="Hm"), {"content": "", "reasoning_content": "Hm", "finish_reason": "length"}),
        (
            answered("length", content="So", tool_calls=[{"function": {"name": "weather", "arguments": '{"ci'}}]),
            {"content": "So", "finish_reason": "length"},
        ),
    ],
    ids=["no thought", "closed thought", "cut off in the thought", "cut off in a call"],
)
def test_replies_to_a_prompt_that_opens_a_thought(tmp_path, out, target, reply, expected):
    template = tmp_path / "template.jinja"
    template.write_text(template_source("qwen3_6"))
    prompts = write_numbered_prompts(tmp_path / "in.jsonl", 1)
    with scripted_server(lambda _: reply) as url:
        regenerate_to(out, target, prompts, server=url, chat_template=template)
    ((_, answer),) = conversations_in(out)
    assert answer == {"role": "assistant"} | expected


def test_a_change_of_encoding_is_refused_on_resume(tmp_path, out, target):
    prompts = write_numbered_prompts(tmp_path / "in.jsonl", 1)
    with scripted_server(lambda _: answered()) as url:
        regenerate_to(out, target, prompts, server=url)
        with pytest.raises(UserError, match="encoding: was 'utf-8', now 'cp1252'"):
            regenerate_to(out, target, prompts, server=url, encoding="cp1252")
