"""Requests to S3-compatible storage, and backing off when they fail. The AWS_* variables give endpoint and keys.

obstore's own retries are over in seconds and ignore Retry-After, so they are switched off here.
"""

import os
import random
import re
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from http.client import HTTPException
from typing import Any, TypeVar

import obstore
import tenacity
from obstore.exceptions import BaseError, GenericError
from obstore.store import S3Store

from dflash_pipeline.common.console import say
from dflash_pipeline.common.errors import Unreachable, UserError, first_line

from . import retries

T = TypeVar("T")
REQUEST_SECONDS = 600  # a shard may be gigabytes
QUICK_REQUEST_SECONDS = 10
PART_RETRIES = 3
JITTER = 0.25  # waits are up to this much longer, so that workers do not all return at once
WAITS_FOR_FIRST_ANSWER = 2  # an endpoint that has never answered is more likely mistyped than down
ANNOUNCED_WAIT_SECONDS = 8
SLOW_DOWN_STATUSES = (429, 503)
PASSING_STATUSES = (408, 500, 502, 504, *SLOW_DOWN_STATUSES)


class Bucket:
    def __init__(self, url: str, has_answered: bool = False) -> None:
        self.url = url
        self.has_answered = has_answered
        has_instance_keys = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true"
        if "AWS_ACCESS_KEY_ID" not in os.environ and not has_instance_keys:
            raise Unreachable(f"There are no keys for {url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
        try:
            self._client = _client(url, REQUEST_SECONDS, 0)
            self._quick_client = _client(url, QUICK_REQUEST_SECONDS, 0)
            self._insistent_client = _client(url, REQUEST_SECONDS, PART_RETRIES)
        except BaseError as error:
            raise self._unreachable(error) from error

    def __reduce__(self) -> tuple[type, tuple[str, bool]]:
        """Another process makes its own clients, so that no key travels in a pickle."""
        return Bucket, (self.url, self.has_answered)

    def call(self, key: str, action: Callable[[S3Store], T], in_parts: bool = False) -> T:
        """The result of `action`, which concerns `key` and is safe to repeat.

        An action `in_parts` makes many requests. It might never get through them all without a failure, so from its
        second attempt on obstore also retries each request.
        """
        _refuse_fork(self.url)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            stop=lambda state: state.attempt_number > len(self._waits(_error_of(state))),
            wait=lambda state: self._wait(key, state),
            before_sleep=self._announce,
            reraise=True,
        )
        try:
            for attempt in retrying:
                with attempt:
                    is_repeat = attempt.retry_state.attempt_number > 1
                    result = action(self._client_for(insists=in_parts and is_repeat))
        except FileNotFoundError as error:
            if "NoSuchBucket" in str(error):
                raise self._unreachable(error) from error
            self.has_answered = True
            raise
        except BaseError as error:
            raise self._unreachable(error) from error
        self.has_answered = True
        return result

    def _client_for(self, insists: bool) -> S3Store:
        if retries.is_impatient():
            return self._quick_client
        if insists and self.has_answered:
            return self._insistent_client
        return self._client

    def _waits(self, error: Any) -> Sequence[float]:
        if retries.is_impatient():
            return retries.BUCKET_WAITS[:1]
        if not self.has_answered and status_code(error) is None:
            return retries.BUCKET_WAITS[:WAITS_FOR_FIRST_ANSWER]
        return retries.BUCKET_WAITS

    def _wait(self, key: str, state: tenacity.RetryCallState) -> float:
        error = _error_of(state)
        waits = self._waits(error)
        if state.attempt_number > len(waits):  # tenacity asks even when it is about to stop
            return 0
        seconds = waits[state.attempt_number - 1]
        if status_code(error) in SLOW_DOWN_STATUSES and not retries.is_impatient():
            seconds = max(seconds, self._asked_wait(key))
        return seconds * random.uniform(1, 1 + JITTER)

    def _asked_wait(self, key: str) -> float:
        """obstore's errors carry no headers, so one HEAD request of our own fetches the server's Retry-After."""
        try:
            signed_url = obstore.sign(self._quick_client, "HEAD", key or "probe", timedelta(minutes=1))
            request = urllib.request.Request(signed_url, method="HEAD")  # not httpx, which would log the signature
            urllib.request.urlopen(request, timeout=QUICK_REQUEST_SECONDS).close()
        except urllib.error.HTTPError as refusal:
            return retries.retry_after({name.lower(): value for name, value in refusal.headers.items()})
        except (BaseError, OSError, HTTPException):
            pass
        return 0

    def _announce(self, state: tenacity.RetryCallState) -> None:
        if state.upcoming_sleep >= ANNOUNCED_WAIT_SECONDS:
            say(f"{self.url}: {first_line(_error_of(state))}\nTrying again in {state.upcoming_sleep:.0f} s.")

    def _unreachable(self, error: BaseException) -> Unreachable:
        if _may_pass(error) and (self.has_answered or status_code(error)):
            advice = "Run the same command again once the server is back."
        else:
            advice = (
                "Check that the bucket exists, and "
                "AWS_ENDPOINT_URL, AWS_REGION, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        return Unreachable(f"Cannot use {self.url}: {first_line(error)}\n{advice}")


@cache
def _first_process() -> int:
    """A forked process inherits the answer."""
    return os.getpid()


def _refuse_fork(url: str) -> None:
    """obstore's threads do not survive a fork. A request from the child would hang there, and may crash the parent."""
    if _first_process() != os.getpid():
        raise UserError(
            f"Cannot use {url} in a process that was forked from one that has used S3. Start processes afresh: "
            'give a DataLoader multiprocessing_context="spawn".'
        )


def status_code(error: BaseException) -> int | None:
    """None if the server gave no whole reply. obstore has the code only in the text of its error."""
    found = re.search(r"status code: (\d{3})", str(error))
    return int(found[1]) if found else None


def _may_pass(error: BaseException) -> bool:
    if not isinstance(error, GenericError) or "AccessDenied" in str(error):  # a refused delete comes with status 200
        return False
    status = status_code(error)
    return status is None or status in PASSING_STATUSES or "<Code>RequestTimeout</Code>" in str(error)


def _error_of(state: tenacity.RetryCallState) -> Any:
    return state.outcome and state.outcome.exception()


def _client(url: str, timeout_seconds: float, own_retries: int) -> S3Store:
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
    first_wait = timedelta(seconds=retries.BUCKET_WAITS[0] + 0.001)  # obstore cannot draw a wait from zero
    return S3Store.from_url(
        url,
        config={"endpoint": endpoint} if endpoint else None,
        client_options={"allow_http": endpoint.startswith("http://"), "timeout": timedelta(seconds=timeout_seconds)},
        retry_config={"max_retries": own_retries, "backoff": {"init_backoff": first_wait}},
    )
