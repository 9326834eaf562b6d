"""How to reach a server: its address, the credentials and each call's metadata."""

import codecs
import re
import warnings
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import grpc
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

try:
    from opentelemetry.propagate import inject
except ValueError as error:  # Its specification asks for a warning.
    warnings.warn(f"Ignoring OTEL_PROPAGATORS. {error}", stacklevel=1)
    inject = TraceContextTextMapPropagator().inject

File = str | PathLike[str]

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # logprobs pass the default of 4 MiB
    ("grpc.use_local_subchannel_pool", 1),  # a new client does not inherit another's reconnect backoff
    ("grpc.max_reconnect_backoff_ms", 5000),  # the default leaves a restarted server unused for two minutes
]
THIS_MACHINE = re.compile(
    r"((dns|ipv4|ipv6):/*)?(localhost\.?|127(\.\d+){3}|0\.0\.0\.0|\[::1?\])(:\d+)?", re.IGNORECASE
)


@dataclass(frozen=True)
class Endpoint:
    target: str
    api_key: str | None = field(default=None, repr=False)
    tls: bool = False
    tls_ca: File | None = None
    tls_client_cert: File | None = None
    tls_client_key: File | None = None

    def __post_init__(self) -> None:
        if (self.tls_client_cert is None) != (self.tls_client_key is None):
            raise ValueError("mutual TLS needs both the client certificate and its key")
        if self.api_key and not _fits_header(self.api_key):
            raise ValueError("the API key must be printable ASCII, with no line break")

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls or self.tls_ca or self.tls_client_cert or self.tls_client_key)

    def channel(self) -> grpc.Channel:
        if credentials := self._credentials():
            return grpc.secure_channel(self.target, credentials, self._options())
        return grpc.insecure_channel(self.target, self._options())

    def async_channel(self) -> grpc.aio.Channel:
        if credentials := self._credentials():
            return grpc.aio.secure_channel(self.target, credentials, self._options())
        return grpc.aio.insecure_channel(self.target, self._options())

    def metadata(self, request_id: str = "") -> tuple[tuple[str, str], ...]:
        headers: dict[str, str] = {}
        inject(headers)
        if self.api_key:
            headers["authorization"] = f"Bearer {self.api_key}"
        # An id that cannot be a header still travels in the message, and the server says what is wrong.
        if request_id and _fits_header(request_id):
            headers["slotline-request-id"] = request_id
        return tuple((key.lower(), value) for key, value in headers.items())

    def _options(self) -> list[tuple[str, int]]:
        """grpc would send even a call to this machine through `https_proxy`."""
        return [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not THIS_MACHINE.fullmatch(self.target)))]

    def _credentials(self) -> grpc.ChannelCredentials | None:
        if not self.uses_tls:
            return None
        files = (self.tls_ca, self.tls_client_key, self.tls_client_cert)
        return grpc.ssl_channel_credentials(*(_read_pem(file) if file else None for file in files))


def _fits_header(text: str) -> bool:
    return text.isascii() and text.isprintable()


def _read_pem(file: File) -> bytes:
    data = Path(file).expanduser().read_bytes().removeprefix(codecs.BOM_UTF8)
    if b"-----BEGIN " not in data:  # grpc would only report, at the first call, an empty address list
        raise ValueError(f"{file} is not in PEM format")
    return data
