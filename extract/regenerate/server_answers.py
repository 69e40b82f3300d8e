"""Answers from OpenAI-compatible servers, such as vLLM and SGLang."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from dflash_pipeline.common.data.conversation import END_THINK, Conversation, Message, parse_message
from dflash_pipeline.common.data.template import ChatTemplate, require_text
from dflash_pipeline.common.errors import RowError, UserError
from dflash_pipeline.extract.settings import RegenerateSettings

from .local_answers import parse_answer

BAD_ROW = (400, 413, 422)
WORTH_RETRYING = (408, 409, 425, 429)  # and every 5xx
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 30
GREETING = Conversation((Message("user", "Hello"),))


class ServerFailure(httpx.HTTPError):
    """Status 500, which the row may have caused as well as the server."""


class ServerAnswers:
    """Safe to call from many threads. Each server has at most --concurrency requests in flight."""

    def __init__(self, settings: RegenerateSettings, template: ChatTemplate) -> None:
        self.settings, self.template = settings, template
        self.load = {_endpoint(server): 0 for server in settings.server}
        self.room = threading.Condition()
        self.key = os.environ.get(settings.api_key_env, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise UserError(f"The key in {settings.api_key_env} has characters that cannot go into an HTTP header.")
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        self.client = httpx.Client(headers=headers, timeout=settings.timeout, limits=httpx.Limits())

    def __call__(self, question: Conversation, seed: int) -> Message:
        prompt = self.template.render(question.messages, question.tools, prompt=True)
        require_text(prompt)
        request, problem = self._request(question, seed), ""
        for retry in range(self.settings.retries + 1):
            time.sleep(min(FIRST_PAUSE_SECONDS * 2 ** (retry - 1), LONGEST_PAUSE_SECONDS) if retry else 0)
            untried = set(self.load)
            while untried:
                with self._claimed(untried) as url:
                    untried.remove(url)
                    try:
                        return _answer(self._post(url, request)["choices"][0], prompt, question)
                    except ServerFailure as error:
                        problem = f"{url} gave {error}"
                        if retry == self.settings.retries and not untried and self._is_sound(url):
                            raise RowError(f"the server fails on it, though not on others ({error})") from None
                    except (httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError) as error:
                        problem = self._hide_key(f"{url} gave {type(error).__name__}: {error}")
        raise UserError(
            f"No server answered in {self.settings.retries + 1} tries ({problem}). Check the servers or raise "
            "--timeout, then run the same command again: the finished rows are kept."
        )

    def _is_sound(self, url: str) -> bool:
        try:
            return bool(self._post(url, self._request(GREETING, 0) | {"max_tokens": 1})["choices"])
        except (httpx.HTTPError, RowError, ValueError, LookupError, TypeError):
            return False

    def _post(self, url: str, request: dict[str, Any]) -> Any:
        reply = self.client.post(url, json=request)
        if reply.is_success:
            return reply.json()
        problem = f"HTTP {reply.status_code}: {self._hide_key(reply.text)[:300]}"
        if reply.status_code in BAD_ROW:
            raise RowError(f"the server refused it ({problem})")
        if reply.status_code == httpx.codes.INTERNAL_SERVER_ERROR:
            raise ServerFailure(problem)
        if reply.status_code in WORTH_RETRYING or reply.is_server_error:
            raise httpx.HTTPError(problem)
        raise UserError(f"{url} said {problem}\nCheck --server, --served-name and {self.settings.api_key_env}.")

    @contextmanager
    def _claimed(self, urls: set[str]) -> Iterator[str]:
        """A place on the least busy of these servers."""
        with self.room:
            self.room.wait_for(lambda: any(self.load[url] < self.settings.concurrency for url in urls))
            url = min(sorted(urls), key=self.load.__getitem__)
            self.load[url] += 1
        try:
            yield url
        finally:
            with self.room:
                self.load[url] -= 1
                self.room.notify_all()

    def _request(self, question: Conversation, seed: int) -> dict[str, Any]:
        settings, messages = self.settings, [message.plain() for message in question.messages]
        unanswered: list[str] = []  # servers want an id on every call, and on the result that belongs to it
        for turn, message in enumerate(messages):
            if "tool_calls" in message:
                message["tool_calls"] = [
                    {"id": f"call_{turn}_{number}"}
                    | call
                    | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
                    for number, call in enumerate(message["tool_calls"])
                ]
                unanswered = [call["id"] for call in message["tool_calls"]]
            if message["role"] == "tool" and unanswered:
                message.setdefault("tool_call_id", unanswered.pop(0))
        request: dict[str, Any] = {"model": settings.served_name or settings.target, "messages": messages, "seed": seed}
        request |= {"max_tokens": settings.max_new_tokens, "temperature": settings.temperature, "top_p": settings.top_p}
        optional = {"tools": question.tools, "chat_template_kwargs": self.template.arguments}
        return request | {key: value for key, value in optional.items() if value}

    def _hide_key(self, text: str) -> str:
        return text.replace(self.key, "[key]") if self.key else text


def _answer(choice: dict[str, Any], prompt: str, question: Conversation) -> Message:
    reply, reason = choice["message"], choice.get("finish_reason")
    if reason in ("abort", "error"):
        raise ValueError(f"the answer ended with {reason}")
    text, cut_off = reply.get("content") or "", reason == "length"
    if reply.get("tool_calls") or reply.get("reasoning_content") or reply.get("reasoning"):
        message = reply | {"role": "assistant", "finish_reason": reason}
        try:
            return parse_message(message)
        except RowError:
            if not cut_off:
                raise
            return parse_message(message | {"tool_calls": None})  # the limit fell inside a call's arguments
    # A server without parsers returns the raw text. A whole answer with no closing tag has lost an empty thought.
    return parse_answer(prompt if cut_off or END_THINK in text else "", text, cut_off, bool(question.tools))


def _endpoint(server: str) -> str:
    try:
        url = httpx.URL(server)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo:
        raise UserError("--server takes a URL like http://localhost:8000/v1, and a key only from the environment.")
    return str(
        url.copy_with(path=(url.path.rstrip("/").removesuffix("/chat/completions") or "/v1") + "/chat/completions")
    )
