"""The HTTP client of every part that calls a server, and how often it tries."""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

import tenacity

from rlexp.core.errors import Fault, describe
from rlexp.core.placement import is_loopback

if TYPE_CHECKING:
    import aiohttp

T = TypeVar("T")
MAX_BODY = 64 << 20
CONNECT_SECONDS = 60
# Before a second try. A model's endpoint and a service's client each bring their own.
FIRST_PAUSE = 0.1


class Transient(Fault):
    """Another try may work. `after` is how many seconds the server has asked us to wait."""

    def __init__(self, words: str, after: float | None = None) -> None:
        super().__init__(words)
        self.after = after


class Unreachable(Transient):
    """No connection could be made."""


class TimedOut(Transient):
    """The server may have done the work all the same."""


@dataclass(frozen=True)
class Response:
    status: int
    headers: Mapping[str, str]
    text: str

    def reason(self) -> str:
        """Of a refusal, in FastAPI's form or in OpenAI's."""
        try:
            body = json.loads(self.text)
            return str(body["detail"] if "detail" in body else body["error"]["message"])
        except (ValueError, LookupError, TypeError):
            return " ".join(self.text.split())


class HttpClient:
    """Requests to one server. `advice` says what to check if a response has no end, as that of a wrong URL may."""

    def __init__(self, url: str, key: str | None, advice: str, *, use_proxy: bool = True) -> None:
        self._url = urlsplit(url)
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._advice = advice
        self.is_remote = not is_loopback(self._url.hostname or "")
        self._use_proxy = use_proxy and self.is_remote
        self._session: aiohttp.ClientSession | None = None

    async def request(
        self,
        route: str,
        body: Any = None,
        *,
        seconds: float | None,
        query: Mapping[str, str] | None = None,
        compress: bool = False,
        follow_redirects: bool = False,
        limit: int = MAX_BODY,
    ) -> Response:
        """A POST of `body` as JSON, or without one a GET. Raises `Transient` unless there is a response."""
        import aiohttp  # it is slow to import

        # Servers drop a connection that has been idle for some seconds, which would look like their death.
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            headers=self._headers,
            trust_env=self._use_proxy,
        )
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self._url._replace(path=self._url.path.rstrip("/") + route if route else self._url.path).geturl(),
                params=query,
                data=body if body is None or isinstance(body, str) else json.dumps(body),
                compress="gzip" if compress else False,
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=CONNECT_SECONDS),
                allow_redirects=follow_redirects,
            ) as response:
                return Response(response.status, response.headers, await self._read(response, limit))
        except aiohttp.ClientConnectorError as error:
            raise Unreachable(f"cannot be reached ({error})") from None
        except TimeoutError:
            raise TimedOut(f"did not answer in {seconds or CONNECT_SECONDS:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            raise Transient(f"broke the connection ({describe(error)})") from None

    async def _read(self, response: "aiohttp.ClientResponse", limit: int) -> str:
        body = bytearray()
        async for chunk in response.content.iter_any():  # unpacked, so the bound holds for gzip too
            body += chunk
            if len(body) > limit:
                raise Fault(f"The server's response is over {limit >> 20} MB. {self._advice}")
        return body.decode(errors="replace")

    async def close(self) -> None:
        if session := self._session:
            self._session = None
            await session.close()


async def with_retries(
    attempt: Callable[[], Awaitable[T]],
    *,
    retries: int | None = None,
    seconds: float = 0,
    pauses: tuple[float, float] = (FIRST_PAUSE, 60),
    on_retry: Callable[[Transient], None] = lambda _: None,
) -> T:
    """Tries again after a `Transient`, so many times or else for so many seconds. Then it raises the last one.

    The pauses double from the first of `pauses` to the second, unless the server has named its own.
    """
    doubling = tenacity.wait_exponential(pauses[0], max=pauses[1]) + tenacity.wait_random(0, pauses[0] / 2)

    def error_of(state: Any) -> Transient:
        return state.outcome.exception()

    async for trial in tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(Transient),
        stop=tenacity.stop_after_delay(seconds) if retries is None else tenacity.stop_after_attempt(retries + 1),
        wait=lambda state: doubling(state) if (after := error_of(state).after) is None else after,
        before_sleep=lambda state: on_retry(error_of(state)),
        reraise=True,
    ):
        with trial:
            result = await attempt()
    return result
