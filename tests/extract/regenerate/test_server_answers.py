import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest

from dflash_pipeline.api import RegenerateSettings, UserError, regenerate
from dflash_pipeline.common.data.columns import Renames
from dflash_pipeline.common.data.conversation import Message
from dflash_pipeline.common.data.forms import parse_row
from dflash_pipeline.common.data.template import ChatTemplate
from dflash_pipeline.common.target import servers
from dflash_pipeline.extract.regenerate.dialogue import Dialogue
from dflash_pipeline.extract.regenerate.generated_text import opens_thought, parse_answer
from dflash_pipeline.extract.regenerate.output import as_row
from support.chats import chat, read_rows, write_rows
from support.processes import finish, free_port, start, wait_until
from support.results import files_of
from support.targets import VOCABULARY, load_target, make_tokenizer, template_source

KEY = "secret-test-key"
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo", "days": 2}}}
PROMPTS = [
    {"prompt": "the cat"},
    {"turns": ["two red hats and a dog", "we sang"]},
    chat("old songs", "stale", "far", "stale"),
]


def run_to(out, target, data, **options):
    return regenerate(
        RegenerateSettings(target=target, data=data, out=out, **{"max_new_tokens": 6, "devices": "cpu"} | options)
    )


def greedy_answer(target, messages, tokens):
    tokenizer = make_tokenizer()
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    return tokenizer.decode(
        load_target(target).generate(ids, max_new_tokens=tokens, do_sample=False)[0, ids.shape[1] :]
    )


@pytest.mark.parametrize(("kind", "devices"), [("dense", "cpu"), ("hybrid", "cpu"), ("dense", "cpu,cpu")])
def test_batched_answers_are_the_targets_own(tmp_path, targets, kind, devices):
    data = write_rows(tmp_path / "prompts.jsonl", PROMPTS)
    result = run_to(tmp_path / "out.jsonl", targets(kind), data, temperature=0, devices=devices)
    rows = read_rows(tmp_path / "out.jsonl")
    assert [row["origin"]["line"] for row in rows] == [1, 2, 3] and result.cut_off == 3
    for question, answer in (row["messages"] for row in rows):
        assert answer == {
            "role": "assistant",
            "content": greedy_answer(targets(kind), [question], 6),
            "finish_reason": "length",
        }


def test_later_turns_follow_the_new_answers(tmp_path, target, monkeypatch):
    monkeypatch.setattr(
        "dflash_pipeline.extract.regenerate.local_answers.stop_tokens", lambda *_: list(range(0, VOCABULARY, 3))
    )
    run_to(tmp_path / "out.jsonl", target, write_rows(tmp_path / "in.jsonl", PROMPTS), temperature=0, max_new_tokens=40)
    rows = [row["messages"] for row in read_rows(tmp_path / "out.jsonl")]
    assert list(map(len, rows)) == [2, 4, 4] and "stale" not in json.dumps(rows)
    assert all(greedy_answer(target, row[:3], 40).startswith(row[3]["content"]) for row in rows[1:])
    assert any(row[3]["content"] for row in rows[1:])


def test_a_kill_loses_and_doubles_nothing(tmp_path, target):
    data, out = write_rows(tmp_path / "in.jsonl", [{"prompt": f"cat {n}"} for n in range(12)]), tmp_path / "out.jsonl"
    script = (
        "import os; from dflash_pipeline.extract.regenerate import journal; append = journal.append\n"
        "journal.append = lambda path, n, row: (append(path, n, row), n == 5 and os.kill(os.getpid(), 9))"
    )
    command = ["regenerate", "--target", target, "--data", data, "--out", out, "--max-new-tokens", 6, "--batch-size", 4]
    finish(start(*command, "--temperature", 0, "--devices", "cpu", script=script), -9)
    out.write_bytes(out.read_bytes()[:-20])  # and the last line is torn
    assert run_to(out, target, data, temperature=0).rows == 12
    run_to(tmp_path / "whole.jsonl", target, data, temperature=0)
    assert out.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
    with pytest.raises(UserError, match="temperature: was"):
        run_to(out, target, data, temperature=1)
    with pytest.raises(UserError, match="did not write it"):
        run_to(data, target, data)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6"])
def test_generated_reasoning_and_tool_calls_render_back_to_the_same_text(name):
    template, question = ChatTemplate(make_tokenizer(template_source(name))), Message("user", "Rain?")
    prompt = template.render([question], prompt=True)
    whole = template.render([question, Message("assistant", "Checking.", "I need data.", (CALL, CALL))])
    generated, options = whole.removeprefix(prompt), {"in_thought": opens_thought(prompt), "has_tools": True}
    parsed = parse_answer(generated.removesuffix(template.closing), cut_off=False, **options)
    assert (parsed.content, parsed.reasoning, len(parsed.tool_calls)) == ("Checking.", "I need data.", 2)
    assert template.render([question, parsed]) == whole
    cut = parse_answer(generated.partition(" data")[0], cut_off=True, **options)
    assert (cut.content, cut.reasoning, cut.cut_off) == ("", "I need", True)


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        (Message("assistant", "", tool_calls=(CALL,)), ["Rain?", "", "sunny", "new", "Thanks", "new"]),
        (Message("assistant", "No idea."), ["Rain?", "No idea.", "Thanks", "new"]),
        (
            Message("assistant", "", tool_calls=(CALL | {"function": {"name": "other", "arguments": {}}},)),
            ["Rain?", ""],
        ),
        (Message("assistant", "No i", cut_off=True), ["Rain?", "No i"]),
    ],
    ids=["same call", "no call", "another call", "cut off"],
)
def test_tool_results_are_kept_only_where_they_still_fit(first, expected):
    user, rest = chat("Rain?")["messages"], chat("", "old", "Thanks", "old")["messages"][1:]
    source = [*user, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "sunny"}, *rest]
    dialogue = Dialogue(parse_row(source, Renames()))
    answers = iter([first, *[Message("assistant", "new")] * 5])
    while dialogue.next_question():
        dialogue.answer(next(answers))
    rewritten = dialogue.so_far()
    assert [message.content for message in rewritten.messages] == expected
    assert parse_row(as_row(rewritten), Renames()) == rewritten


@contextmanager
def scripted_server(reply):
    """A server on loopback. `reply(request)` gives the status and the body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, body = reply(request | {"path": self.path, "key": self.headers["Authorization"]})
            with suppress(ConnectionError):  # the client may have given up
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def answered(**message):
    return 200, {"choices": [{"message": {"content": "yes"} | message, "finish_reason": "stop"}]}


def test_servers_are_shared_retried_and_never_overloaded(tmp_path, target, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(servers, "FIRST_PAUSE_SECONDS", 0.01)
    requests, room, troubles = [], threading.Semaphore(2), {"1": [503, 429], "2": ["garbage"], "3": [400]}

    def reply(request):
        requests.append((request, room.acquire(blocking=False)))
        time.sleep(0.02)
        room.release()
        trouble = (troubles.get(request["messages"][0]["content"]) or [None]).pop()
        if trouble:
            return (200, {}) if trouble == "garbage" else (trouble, f"refused {request['key']}")
        calls = [{"id": "1", "function": {"name": "weather", "arguments": '{"days": 2}'}}]
        return answered(reasoning="Hm.", tool_calls=calls)

    data, dead = (
        write_rows(tmp_path / "in.jsonl", [{"prompt": str(n)} for n in range(12)]),
        f"http://127.0.0.1:{free_port()}",
    )
    with scripted_server(reply) as url:
        options = {"server": [dead, url], "concurrency": 2, "template_args": '{"enable_thinking": true}'}
        result = run_to(tmp_path / "out.jsonl", target, data, **options)
    rows = read_rows(tmp_path / "out.jsonl")
    assert [row["row"] for row in rows] == [0, 1, 2, *range(4, 12)] and result.rejected == 1
    assert rows[0]["messages"][1]["reasoning_content"] == "Hm."
    assert rows[0]["messages"][1]["tool_calls"][0]["function"] == {"name": "weather", "arguments": {"days": 2}}
    for request, within_bounds in requests:
        assert within_bounds and (request["path"], request["key"]) == ("/v1/chat/completions", f"Bearer {KEY}")
        assert request["chat_template_kwargs"] == {"enable_thinking": True}
    assert "HTTP 400" in read_rows(tmp_path / "out.jsonl.rejected.jsonl")[0]["reason"]
    assert not any(KEY.encode() in content for content in files_of(tmp_path).values())


@pytest.mark.parametrize(("trouble", "message"), [(401, "Check --server"), (None, "Timeout")])
def test_a_failing_server_stops_the_command_and_the_same_one_resumes(tmp_path, target, monkeypatch, trouble, message):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    data, mended, asked = (
        write_rows(tmp_path / "in.jsonl", [{"prompt": str(n)} for n in range(5)]),
        threading.Event(),
        [],
    )

    def reply(request):
        asked.append(request["messages"][0]["content"])
        if asked[-1] == "3" and not mended.is_set():
            return (trouble, request["key"]) if trouble else (mended.wait(60), answered())[1]
        return answered()

    with scripted_server(reply) as url:
        options = {"server": url, "concurrency": 1, "retries": 0, "timeout": 3}
        with pytest.raises(UserError, match=message) as failure:
            run_to(tmp_path / "out.jsonl", target, data, **options)
        mended.set()
        assert run_to(tmp_path / "out.jsonl", target, data, **options).rows == 5
    assert asked == list("012334") and KEY not in str(failure.value)


def test_a_row_that_breaks_a_sound_server_is_rejected_and_a_broken_server_stops_the_command(tmp_path, target):
    data, failing = write_rows(tmp_path / "in.jsonl", [{"prompt": str(n)} for n in range(6)]), {"2", "Hello"}
    with scripted_server(lambda r: (500, "oops") if r["messages"][0]["content"] in failing else answered()) as url:
        options = {"server": url, "concurrency": 1, "retries": 0}
        with pytest.raises(UserError, match="HTTP 500"):
            run_to(tmp_path / "out.jsonl", target, data, **options)
        failing.remove("Hello")
        result = run_to(tmp_path / "out.jsonl", target, data, **options)
    assert (result.rows, result.rejected) == (5, 1)


@pytest.mark.parametrize(
    ("reply", "reason", "expected"),
    [
        ({"content": "Yes."}, "stop", {"content": "Yes."}),
        ({"content": "Hm.\n</think>\n\nYes."}, "stop", {"content": "Yes.", "reasoning_content": "Hm."}),
        ({"content": "Hm"}, "length", {"content": "", "reasoning_content": "Hm", "finish_reason": "length"}),
        (
            {"content": "So", "tool_calls": [{"function": {"name": "weather", "arguments": '{"ci'}}]},
            "length",
            {"content": "So", "finish_reason": "length"},
        ),
    ],
)
def test_replies_to_a_prompt_that_opens_a_thought(tmp_path, target, reply, reason, expected):
    (template := tmp_path / "template.jinja").write_text(template_source("qwen3_6"))
    data = write_rows(tmp_path / "in.jsonl", PROMPTS[:1])
    with scripted_server(lambda _: (200, {"choices": [{"message": reply, "finish_reason": reason}]})) as url:
        run_to(tmp_path / "out.jsonl", target, data, server=url, chat_template=template)
    assert read_rows(tmp_path / "out.jsonl")[0]["messages"][1] == {"role": "assistant"} | expected


def test_transformers_serve_gives_the_same_answers_as_the_target_in_process(tmp_path, target):
    port, data = free_port(), write_rows(tmp_path / "in.jsonl", PROMPTS)
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        target,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]

    def up():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health").is_success

    with subprocess.Popen([*command, "--device", "cpu", "--dtype", "float32"]) as server:
        try:
            wait_until(up, server)
            run_to(tmp_path / "served.jsonl", target, data, temperature=0, server=f"http://127.0.0.1:{port}/v1")
        finally:
            server.kill()
    run_to(tmp_path / "local.jsonl", target, data, temperature=0)
    served, local = (
        [row["messages"] for row in read_rows(tmp_path / name)] for name in ("served.jsonl", "local.jsonl")
    )
    assert served == [[m | {"content": m["content"].strip()} for m in row] for row in local]  # this server trims
