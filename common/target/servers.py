"""A client for the target as OpenAI-compatible servers, such as vLLM and SGLang, serve it."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx
import tenacity

from dflash_pipeline.common.errors import RowError, UserError

T = TypeVar("T")
REFUSED = (400, 413, 422)  # the request is at fault
WORTH_RETRYING = (408, 409, 425, 429)  # and every 5xx
FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 30
MALFORMED_REPLY = (ValueError, LookupError, TypeError, AttributeError)
QUOTED_CHARS = 300


@dataclass(frozen=True)
class ServerOptions:
    urls: tuple[str, ...]
    model: str  # its name on the servers
    concurrency: int  # requests in flight to each
    timeout: float
    retries: int
    key_variable: str


class _NoAnswer(Exception):
    """One server gave no usable answer to one request."""

    def __init__(self, url: str, problem: str, status: int | None = None) -> None:
        super().__init__(f"{url} gave {problem}")
        self.url = url
        self.problem = problem
        self.status = status


class ServerPool:
    """Safe to call from many threads."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.in_flight = {_chat_endpoint(url): 0 for url in options.urls}
        self.room = threading.Condition()
        self.key = os.environ.get(options.key_variable, "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise UserError(f"The key in {options.key_variable} has characters that cannot go into an HTTP header.")
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        self.client = httpx.Client(headers=headers, timeout=options.timeout, limits=httpx.Limits())

    def chat(self, request: dict[str, Any], read: Callable[[dict[str, Any]], T]) -> T:
        """What `read` makes of the reply's first choice. A reply that it cannot make sense of is asked for again."""
        tries = self.options.retries + 1
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_NoAnswer),
            stop=tenacity.stop_after_attempt(tries),
            wait=tenacity.wait_exponential(multiplier=FIRST_PAUSE_SECONDS, max=LONGEST_PAUSE_SECONDS),
            reraise=True,
        )
        try:
            return retrying(self._ask_each, request, read)
        except _NoAnswer as failure:
            if failure.status == httpx.codes.INTERNAL_SERVER_ERROR and self._answers_a_greeting(failure.url):
                raise RowError(f"the server fails on it, though not on others ({failure.problem})") from None
            raise UserError(
                f"No server answered in {tries} tries ({failure}). Check the servers or raise "
                "--timeout, then run the same command again: the finished rows are kept."
            ) from None

    def _ask_each(self, request: dict[str, Any], read: Callable[[dict[str, Any]], T]) -> T:
        """Asks one server after another until one answers."""
        untried = set(self.in_flight)
        while True:
            with self._place_on_one_of(untried) as url:
                untried.remove(url)
                try:
                    return self._ask(url, request, read)
                except _NoAnswer:
                    if not untried:
                        raise

    def _answers_a_greeting(self, url: str) -> bool:
        greeting = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
        try:
            with self._place_on_one_of({url}):
                self._ask(url, greeting, lambda choice: choice)
        except (_NoAnswer, RowError):
            return False
        return True

    def _ask(self, url: str, request: dict[str, Any], read: Callable[[dict[str, Any]], T]) -> T:
        try:
            reply = self.client.post(url, json={"model": self.options.model} | request)
            if not reply.is_success:
                raise self._error_for(url, reply)
            return read(reply.json()["choices"][0])
        except (httpx.HTTPError, *MALFORMED_REPLY) as error:
            raise _NoAnswer(url, self._hide_key(f"{type(error).__name__}: {error}")) from None

    def _error_for(self, url: str, reply: httpx.Response) -> Exception:
        problem = f"HTTP {reply.status_code}: {self._hide_key(reply.text)[:QUOTED_CHARS]}"
        if reply.status_code in REFUSED:
            return RowError(f"the server refused it ({problem})")
        if reply.status_code in WORTH_RETRYING or reply.is_server_error:
            return _NoAnswer(url, problem, reply.status_code)
        return UserError(f"{url} said {problem}\nCheck --server, --served-name and {self.options.key_variable}.")

    @contextmanager
    def _place_on_one_of(self, urls: set[str]) -> Iterator[str]:
        """Waits for room on the least busy of these servers, and yields its URL."""
        with self.room:
            self.room.wait_for(lambda: any(self.in_flight[url] < self.options.concurrency for url in urls))
            url = min(sorted(urls), key=lambda url: self.in_flight[url])
            self.in_flight[url] += 1
        try:
            yield url
        finally:
            with self.room:
                self.in_flight[url] -= 1
                self.room.notify_all()

    def _hide_key(self, text: str) -> str:
        return text.replace(self.key, "[key]") if self.key else text


def _chat_endpoint(server: str) -> str:
    try:
        url = httpx.URL(server)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo:
        raise UserError("--server takes a URL like http://localhost:8000/v1, and a key only from the environment.")
    base = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return str(url.copy_with(path=f"{base}/chat/completions"))
