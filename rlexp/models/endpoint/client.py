"""A `ChatModel` over HTTP, with bounded concurrency and retries."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

from rlexp.core.chat_models import Reply, TooLong, Usage, cost_of
from rlexp.core.errors import Fatal, Fault, Misconfigured, UserError, shorten
from rlexp.core.models import Model, TokenScores
from rlexp.core.records import Message
from rlexp.core.secrets import MARK, redact
from rlexp.core.waiting import cancel, off_the_clock
from rlexp.models.endpoint.replies import is_too_long, read_reply, read_scores, retry_after
from rlexp.models.endpoint.settings import USUAL_KEY, Served
from rlexp.runtime.http import MAX_BODY, HttpClient, Response, TimedOut, Transient, Unreachable, with_retries
from rlexp.runtime.store import Store, key_for

log = logging.getLogger(__name__)

T = TypeVar("T")
Try = Callable[[], Coroutine[Any, Any, T]]
# Longer than the usual one, as a hosted model's refusal is most often a rate limit.
FIRST_PAUSE = 0.5
# Failed calls in a row after which a server is given up.
HOPELESS = 32
# Room in a response for one token with its logprob, rank and text.
SCORE_BYTES = 200


class ChatEndpoint:
    """`place` is its config key, for messages."""

    def __init__(self, served: Served, place: str) -> None:
        self.usage = Usage()
        # With one, a seeded request is paid for once, and is seen through even if its caller stops.
        self.journal: Store | None = None
        self._served = served
        self._place = place
        self._slots = asyncio.Semaphore(served.concurrency)
        self._sent: set[asyncio.Task[Any]] = set()
        self._not_before = 0.0
        self._failures = 0
        self._answered = False
        self._limit_key = "max_tokens"

    @property
    def identity(self) -> str:
        return self._served.model_dump_json(include={"base_url", "name", "extra_body", "max_tokens", "temperature"})

    @property
    def prices(self) -> Served:
        return self._served

    @property
    def text_side(self) -> Model:
        return Model(name=self._served.tokenizer or self._served.name)

    @cached_property
    def _http(self) -> HttpClient:
        """Made at the first request, since a user's file may export the key as it loads."""
        return HttpClient(self._served.base_url, self._key, f"Check {self._place}.base_url.")

    @property
    def _key(self) -> str:
        return os.environ.get(self._served.key_variable or "", "").strip()

    def check(self) -> None:
        name = self._served.key_variable
        hosted = urlsplit(self._served.base_url).hostname == "api.openai.com"
        if name and not self._key and (name != USUAL_KEY or hosted):
            raise UserError(
                f"{name} is not set. Export the key of {self._served.base_url} under that name, or change "
                f"{self._place}.api_key_env or .base_url."
            )
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{name} holds characters that no key has. Export it again.")

    async def chat(
        self,
        messages: list[Message],
        *,
        tools: Sequence[Message] = (),
        stop: Sequence[str] = (),
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        may_call: bool = True,
        top_p: float | None = None,
        top_k: int | None = None,
    ) -> Reply:
        served = self._served
        body = {
            "model": served.name,
            "messages": messages,
            "tools": list(tools) or None,
            "tool_choice": "none" if tools and not may_call else None,
            "stop": list(stop) or None,
            "max_tokens": max_tokens or served.max_tokens,
            "temperature": served.temperature if temperature is None else temperature,
            "top_p": top_p,
            "top_k": top_k,
            "seed": None if seed is None else seed % 2**31,
        }
        body = {name: value for name, value in (body | served.extra_body).items() if value is not None}
        key = key_for(seed, body) if self.journal and seed is not None else None
        if self.journal and key and (known := self.journal.get(key)):
            return Reply(**known)
        return await self._request(partial(self._try, body, key), see_through=bool(key))

    async def score(self, ids: list[int], start: int, top_k: int) -> TokenScores:
        """By `prompt_logprobs`, which vLLM adds to Completions."""
        body = {"model": self._served.name, "prompt": ids, "max_tokens": 1, "prompt_logprobs": top_k}
        limit = MAX_BODY + SCORE_BYTES * len(ids) * (top_k + 1)

        async def attempt() -> TokenScores:
            response = await self._post("/completions", body | self._served.extra_body, limit)
            if response.status != 200:
                raise self._refusal(response)
            scores = read_scores(response.text, ids, start, top_k, self._place)
            self._answered = True
            self._failures = 0
            self.usage.add(len(ids), 1, cost_of(self._served, len(ids), 1))
            return scores

        return await self._request(attempt, see_through=False)

    async def _request(self, attempt: Try[T], see_through: bool) -> T:
        with off_the_clock():
            async with self._slots:  # held between tries too, so that a struggling server gets no more
                try:
                    return await self._persist(attempt, see_through)
                except TooLong:
                    raise
                except Fault as fault:
                    self._failures += 1
                    if self._failures >= max(HOPELESS, 2 * self._served.concurrency) and not isinstance(fault, Fatal):
                        raise Fatal(f"{fault} The last {self._failures} calls have all failed.") from None
                    raise

    async def close(self) -> None:
        if self._sent and self.journal:
            log.warning("Waiting for %d replies that are already paid for.", len(self._sent))
            await asyncio.wait(self._sent)  # each has its deadline
        await cancel(self._sent)
        await self._http.close()

    async def _persist(self, attempt: Try[T], see_through: bool) -> T:
        served = self._served
        try:
            once = partial(self._once, attempt, see_through)
            pauses = (min(FIRST_PAUSE, served.max_wait), served.max_wait)
            return await with_retries(once, retries=served.retries, pauses=pauses, on_retry=self._count_retry)
        except Transient as last:
            why = f"{served.base_url} {self._clean(str(last), 500)}"
            if isinstance(last, Unreachable):
                raise Fatal(f"{why}. Start the server, or check {self._place}.base_url.") from None
            raise Fault(f"{why}. That was try {served.retries + 1}; see {self._place}.retries.") from None

    async def _once(self, attempt: Try[T], see_through: bool) -> T:
        while (held := self._not_before - time.monotonic()) > 0:
            await asyncio.sleep(held)
        work = asyncio.create_task(attempt())
        self._sent.add(work)
        work.add_done_callback(self._forget)
        return await (asyncio.shield(work) if see_through else work)

    def _count_retry(self, error: Transient) -> None:
        if not self.usage.retries:
            why = self._clean(str(error), 500)
            log.warning("%s %s. Trying again; later retries are only counted.", self._served.base_url, why)
        self.usage.retries += 1
        if error.after:  # a rate limit holds for all of our requests
            self._not_before = max(self._not_before, time.monotonic() + error.after)

    def _forget(self, work: asyncio.Task[Any]) -> None:
        self._sent.discard(work)
        if not work.cancelled():
            work.exception()  # or asyncio reports one that no caller waited for

    async def _try(self, body: dict[str, Any], key: str | None) -> Reply:
        limit_key = self._limit_key
        started = time.perf_counter()
        sent = {limit_key if name == "max_tokens" else name: value for name, value in body.items()}
        response = await self._post("/chat/completions", sent)
        status = response.status
        text = response.text
        if status == 400 and limit_key == "max_tokens" and "max_completion_tokens" in text and "nsupported" in text:
            self._limit_key = "max_completion_tokens"  # OpenAI's reasoning models take only this
            return await self._try(body, key)
        if status != 200:
            raise self._refusal(response)
        reply = replace(read_reply(text, self._served, self.usage), seconds=time.perf_counter() - started)
        self._answered = True
        self._failures = 0
        if self.journal and key:
            self.journal.put(key, asdict(reply))
        return reply

    async def _post(self, route: str, body: dict[str, Any], limit: int = MAX_BODY) -> Response:
        try:
            response = await self._http.request(route, body, seconds=self._served.timeout, limit=limit)
        except TimedOut as error:
            self.usage.add(None, None)  # the server may well bill it
            raise TimedOut(f"{error} ({self._place}.timeout)") from None
        # Some servers quote the key. A dummy one, such as EMPTY, may well be a word of a reply.
        return replace(response, text=response.text.replace(self._key, MARK)) if len(self._key) > 11 else response

    def _refusal(self, response: Response) -> Exception:
        status = response.status
        said = response.reason()
        place = self._place
        why = f"answered {status} ({self._clean(said) or 'with no reason'})"
        whole = f"{self._served.base_url} {why}."
        if "insufficient_quota" in response.text or status == 402:
            return Fatal(f"{whole} The account is out of credit.")
        if status in (400, 413, 422) and is_too_long(said):
            return TooLong(whole)
        if status in (408, 409, 425, 429) or status >= 500:
            after = retry_after(response.headers)
            if after and after > self._served.max_wait:
                return Fatal(f"{self._served.base_url} {why}, and asks to wait {after:.0f} s, over {place}.max_wait.")
            return Transient(why, after)
        if status == 401 or (status == 403 and not self._answered):
            return Misconfigured(f"{whole} Export a valid key, and name its variable in {place}.api_key_env.")
        if status in (404, 405) or status < 400:
            name = "model.name" if place == "sampler" else f"{place}.name"
            return Misconfigured(f"{whole} Check {place}.base_url, and {name}={self._served.name}.")
        return Fault(f"{whole} If it refuses a field, see {place}.extra_body.")

    def _clean(self, text: str, limit: int = 300) -> str:
        return shorten(" ".join(redact(text.replace(self._key, MARK) if len(self._key) > 5 else text).split()), limit)
