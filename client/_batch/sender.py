"""Sends requests over HTTP, and decides which failures are worth another try."""

import asyncio
import random
import socket
import ssl
import time
from collections.abc import Callable
from typing import Any

import httpx

from .._endpoint import THIS_MACHINE, Endpoint
from .._errors import CommandError
from .requests import Request

_ATTEMPTS = 3
_MAY_PASS = (408, 422, 429, 500)  # Another try may succeed, but the request may also be the cause.
_AWAY = (502, 503, 504)
_SHUT_OUT = (401, 403, 407)
_CONNECT_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 5.0


class Sender:
    """A failure that says nothing about its request is never a result, so that a rerun sends it again."""

    def __init__(
        self, endpoint: Endpoint, timeout: float | None, wait: float, say: Callable[[str], None]
    ) -> None:
        self._url = _read_url(endpoint.target)
        if endpoint.uses_tls and self._url.scheme != "https":
            raise CommandError("the TLS flags need a --url that starts with https://")
        try:
            self._tls = ssl.create_default_context(cafile=endpoint.tls_ca)
            if endpoint.tls_client_cert:
                self._tls.load_cert_chain(endpoint.tls_client_cert, endpoint.tls_client_key)
        except OSError as error:
            raise CommandError(f"cannot load the PEM files of the TLS flags: {error}") from None
        self._headers = {"content-type": "application/json", **dict(endpoint.metadata())}
        self._timeout = timeout
        self._wait = wait
        self._say = say
        self._away_since: float | None = None  # of the first failure to reach it since its last answer

    def connection(self) -> httpx.AsyncClient:
        """One for each request in flight, because httpx searches a shared pool anew for every request."""
        transport = None  # httpx's own, which follows the proxy variables
        if THIS_MACHINE.fullmatch(self._url.netloc.decode()):
            transport = httpx.AsyncHTTPTransport(verify=self._tls)
        timeout = httpx.Timeout(self._timeout, connect=_CONNECT_SECONDS)
        return httpx.AsyncClient(
            base_url=self._url, headers=self._headers, verify=self._tls, timeout=timeout, transport=transport
        )

    async def check_models(self, named: set[str]) -> None:
        """Waits for the server, and raises if every request would fail for its model's name."""
        async with self.connection() as http:
            try:
                response = await self._reach(http, http.build_request("GET", "/v1/models", timeout=60))
                served = [str(model["id"]) for model in response.json()["data"]]
            except (httpx.TimeoutException, ValueError, LookupError, TypeError):
                raise CommandError(f"{self._url} lists no models: give the server's --http address") from None
        if not named & {"", *served}:
            raise CommandError(
                f"the requests name the model {min(named)!r:.80}, but the server has {', '.join(served)}: "
                "change them, or serve with that name as an --alias"
            )

    async def send(self, http: httpx.AsyncClient, request: Request) -> dict[str, Any]:
        """Returns a result's `response` and `error`."""
        for attempt in range(_ATTEMPTS):
            await asyncio.sleep(attempt * random.random())
            try:
                response = await self._reach(
                    http, http.build_request("POST", request.route, content=request.body)
                )
            except httpx.TimeoutException:
                error = {"code": "request_timeout", "message": f"no answer came in {self._timeout} seconds"}
                outcome: dict[str, Any] = {"response": None, "error": error}
                continue
            outcome = {"response": _describe(response), "error": None}
            if response.status_code not in _MAY_PASS:
                break
        return outcome

    async def _reach(self, http: httpx.AsyncClient, request: httpx.Request) -> httpx.Response:
        """Repeats a request for as long as the queue is full, or for a while if the server is away."""
        request.extensions["trace"] = _keep_alive
        pause = 0.25
        while True:
            try:
                response = await http.send(request)
            except (httpx.ReadTimeout, httpx.WriteTimeout) as error:
                if self._timeout is not None:
                    raise
                self._note_absence(type(error).__name__)
            except httpx.RequestError as error:
                self._note_absence(str(error) or type(error).__name__)
            else:
                status = response.status_code
                if status in _SHUT_OUT:
                    raise CommandError(f"{self._url} answered {status}: check --api-key")
                if status in _AWAY:
                    self._note_absence(f"it answered {status}")
                else:
                    self._away_since = None
                    if status != 429 or "retry-after" not in response.headers:
                        return response
            await asyncio.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _note_absence(self, cause: str) -> None:
        if self._away_since is None:
            self._away_since = time.monotonic()
            self._say(f"Waiting up to {self._wait:g} s for {self._url} ({cause})")
        if time.monotonic() - self._away_since >= self._wait:
            raise CommandError(f"cannot reach {self._url} ({cause}): run this command again once it serves")


async def _keep_alive(event: str, details: dict[str, Any]) -> None:
    """An answer may take any time, so only TCP's probes can tell that the server's machine has gone."""
    if event == "connection.connect_tcp.complete":
        connection = details["return_value"].get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):  # The default is two hours.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)


def _read_url(text: str) -> httpx.URL:
    try:  # OpenAI's clients take an address that ends in /v1, and each request's route has it too.
        url = httpx.URL(text.rstrip("/").removesuffix("/v1"))
        if url.scheme in ("http", "https") and url.host and not url.userinfo and (url.port or 0) < 1 << 16:
            return url
    except httpx.InvalidURL:
        pass
    raise CommandError("--url must look like http://HOST:PORT")


def _describe(response: httpx.Response) -> dict[str, Any]:
    try:
        body = response.json()
    except ValueError:  # such as a proxy's error page
        body = {"error": {"message": response.text}}
    request_id = response.headers.get("x-request-id", "")
    return {"status_code": response.status_code, "request_id": request_id, "body": body}
