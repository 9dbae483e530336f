"""One request to an OpenAI-compatible server, and what its failures mean."""

import asyncio
import contextlib
import ipaddress
import math
import os
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import httpx2
import openai
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from nightlab.agents.agent import Call, Unavailable
from nightlab.agents.checking import Busy, is_passing
from nightlab.agents.workshop import POLL_SECONDS, give_up_if_due

NO_CREDIT = re.compile(r"insufficient_quota|credit_balance|_spend_limit_|_usage_limit_")
TOO_LONG = re.compile(r"context[ _](length|size|window)|prompt is too long|request too large", re.I)
NO_CREDIT_SECONDS, LONGEST_WAIT_SECONDS = 3600, 86_400
GATEWAY_TIMEOUTS = (408, 504, 524)  # the model may have done the work


class Message(BaseModel):
    content: str | None = None


class Choice(BaseModel):
    message: Message
    finish_reason: str | None = None


class Usage(BaseModel):
    prompt_tokens: NonNegativeInt = 0
    completion_tokens: NonNegativeInt = 0
    total_tokens: NonNegativeInt = 0


class Completion(BaseModel):
    """The fields that we read. The client's own types are not validated."""

    choices: list[Choice] = Field(min_length=1)
    usage: Usage | None = None


class Unserved(Exception):
    """A request that certainly cost nothing."""

    def __init__(self, failure: Unavailable) -> None:
        self.failure = failure


class TooLong(Unavailable):
    pass


def complete(url: str, body: Mapping[str, Any], limit: float, call: Call) -> Completion:
    try:
        return Completion.model_validate_json(asyncio.run(_post(url, body, limit, call)))
    except ValidationError:
        raise Unavailable(f"The answer from {url} is no chat completion. Check chat_url.") from None
    except openai.APIConnectionError as error:
        failure = Unavailable(f"{url} can't be reached: {error.__cause__ or error}")
        raise (Unserved(failure) if isinstance(error.__cause__, httpx2.ConnectError) else failure) from None
    except openai.APIStatusError as error:
        failure = _meaning(url, error)
        raise (failure if error.status_code in GATEWAY_TIMEOUTS else Unserved(failure)) from None


async def _post(url: str, body: Mapping[str, Any], limit: float, call: Call) -> bytes:
    """Asynchronous so that it can be cancelled: a closed connection also stops a local server's work."""
    deadline = time.monotonic() + limit
    transport = openai.DefaultAsyncHttpxClient(trust_env=not is_loopback(url))  # no proxy for this machine
    async with openai.AsyncOpenAI(
        base_url=url, api_key=key_for(url) or "none", max_retries=0, timeout=None, http_client=transport
    ) as client:
        create = client.chat.completions.with_raw_response.create
        request = asyncio.ensure_future(create(model=body["model"], messages=body["messages"], extra_body=body))
        try:
            while not request.done():
                give_up_if_due(call, deadline, limit)
                await asyncio.wait([request], timeout=POLL_SECONDS)
            return request.result().content
        finally:
            request.cancel()


def key_for(url: str) -> str:
    is_private = urlsplit(url).scheme == "https" or is_loopback(url)
    return os.environ.get("OPENAI_API_KEY", "").strip() if is_private else ""


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _meaning(url: str, error: openai.APIStatusError) -> Unavailable:
    said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
    reason = f"{url} answered {error.status_code}: {said}"
    if error.status_code == 402 or NO_CREDIT.search(f"{error.type} {error.code}"):
        return Unavailable(reason, time.time() + NO_CREDIT_SECONDS)
    if error.status_code == 413 or TOO_LONG.search(f"{error.type} {error.code} {said}"):
        return TooLong(reason)
    if is_passing(error.status_code):
        return Busy(reason, retry_time(error.response.headers))
    if error.status_code in (401, 403) and not key_for(url):
        return Unavailable(f"Set OPENAI_API_KEY, which is sent only over https or to this machine. {reason}")
    return Unavailable(reason)


def retry_time(headers: Mapping[str, str]) -> float | None:
    now = time.time()
    for read in (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - now,
    ):
        with contextlib.suppress(KeyError, ValueError):
            if math.isfinite(seconds := read()):
                return now + min(max(seconds, 0), LONGEST_WAIT_SECONDS)
    return None
