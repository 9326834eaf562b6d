"""Who may call, and who is calling: the TLS files, keys and origins, which both transports share."""

import asyncio
import codecs
import hashlib
import json
import logging
import re
import ssl
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from .errors import CallError, Code, StartupError, quote

log = logging.getLogger(__name__)

_REREAD_SECONDS = 1.0
_NAME_BYTES = 1024  # of a caller that a header names
_KEY = re.compile(r"(?!(name|max-priority|max-running)=)[!-~]+")
_KEY_OPTION = re.compile(r"name=[!-~]+|max-priority=[+-]?[0-9]{1,10}|max-running=0*[1-9][0-9]{0,9}")
_LEAST_PRIORITY = -(2**31)
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]+)?")


@dataclass(frozen=True)
class Tls:
    cert: Path
    key: Path
    client_ca: Path | None = None  # if set, every client must show a certificate that it signed

    def context(self) -> ssl.SSLContext:
        """Raises StartupError if the files are unusable, with more of the cause than grpc would give."""
        for flag, file in (("--tls-cert", self.cert), ("--tls-key", self.key)):
            read_pem(flag, file)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.cert, self.key, password="")  # or OpenSSL would ask the terminal
        except ssl.SSLError as error:
            raise StartupError(
                f"--tls-cert {self.cert} and --tls-key {self.key} must be a certificate and its own private "
                f"key, with no passphrase. OpenSSL says: {error}"
            ) from error
        if self.client_ca is not None:
            context.verify_mode = ssl.CERT_REQUIRED
            authorities = read_pem("--tls-client-ca", self.client_ca).decode("ascii", errors="ignore")
            try:
                context.load_verify_locations(cadata=authorities)
            except ssl.SSLError as error:
                raise StartupError(f"--tls-client-ca {self.client_ca} holds no certificate.") from error
        return context


@dataclass(frozen=True)
class Caller:
    """Whom a request belongs to. Two callers share no cached prefix and no request id."""

    # What tells it from all others: its kind, and what is known of it. It may come from a key: never show it.
    identity: str = field(repr=False)
    name: str = field(default="", compare=False)  # what telemetry shows; empty if it has none
    # The limits of the key that it came with.
    max_priority: int | None = field(default=None, compare=False)
    max_running: int | None = field(default=None, compare=False)

    @classmethod
    def named(cls, name: str) -> "Caller":
        return cls(f"name {name}", name)

    def allowed_priority(self, asked: int) -> int:
        return asked if self.max_priority is None else min(asked, self.max_priority)

    def scope(self, salt: str) -> str:
        """The key under which its work is cached. No other caller or salt gives the same one."""
        return json.dumps([self.identity, salt])


EVERYONE = Caller("everyone")  # the one caller of a server that has neither keys nor --caller-header
SERVER = Caller("server")  # of the requests that the server makes itself


class Security:
    def __init__(
        self,
        tls: Tls | None = None,
        keys: Mapping[str, Caller] | None = None,
        caller_header: str | None = None,
        origins: Iterable[str] = (),
    ) -> None:
        self.tls = tls
        self.origins = frozenset(origins)
        self._caller_header = caller_header
        self.replace_keys(keys or {})

    def replace_keys(self, keys: Mapping[str, Caller]) -> None:
        # By digest, so that the time that a look-up takes says nothing of any key.
        self._keys = {_digest(key): caller for key, caller in keys.items()}

    def identify(self, headers: Sequence[tuple[str, str]]) -> Caller:
        """Takes a call's headers, with their names in lower case. Raises if they show no known caller."""
        if self._keys:
            scheme, _, bearer = _only("authorization", headers).partition(" ")
            # Anthropic's clients use a header of their own.
            for key in (bearer.strip() if scheme.lower() == "bearer" else "", _only("x-api-key", headers)):
                if caller := self._keys.get(_digest(key)):
                    return caller
            message = "send `authorization: Bearer KEY` or `x-api-key: KEY`, with a key that the server has"
        elif self._caller_header:
            name = _only(self._caller_header, headers)
            if 0 < len(name) <= _NAME_BYTES and name.isascii() and name.isprintable():
                return Caller.named(name)
            message = (
                f"the header {self._caller_header} must name the caller once, in 1 to {_NAME_BYTES} "
                "printable ASCII characters: call through the proxy that sets it"
            )
        else:
            return EVERYONE
        raise CallError(Code.UNAUTHENTICATED, message)

    def check_origin(self, origin: str | None) -> None:
        """A page cannot borrow a key. It can borrow the place on the network of whoever visits it."""
        if origin is not None and not self._keys and self.origins.isdisjoint((origin, "*")):
            message = f"the web page at {quote(origin)} may not call: serve with it as a --cors-origin"
            raise CallError(Code.PERMISSION_DENIED, message)


class KeyFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_regular = path.is_file()  # A pipe can be read only once.
        self._data = _read("--api-key-file", path)
        self.first_keys = _parse_keys(self._data, path)

    async def follow(self, take: Callable[[dict[str, Caller]], None]) -> None:
        """Passes on each change, until it is cancelled.

        It compares contents, as a mounted secret is swapped by a link, and waits until two readings agree, as
        an editor may be halfway through writing.
        """
        before = taken = (self._data, "")
        while self._is_regular:
            await asyncio.sleep(_REREAD_SECONDS)
            now = await asyncio.to_thread(self._reread)
            if now == before != taken:
                data, problem = taken = now
                try:
                    if problem:
                        raise StartupError(problem)
                    take(keys := _parse_keys(data, self._path))
                    log.info("--api-key-file %s has changed. Keys in use: %d", self._path, len(keys))
                except StartupError as error:
                    log.error("%s The old keys stay in use.", error)
            before = now

    def _reread(self) -> tuple[bytes, str]:
        try:
            return _read("--api-key-file", self._path), ""
        except StartupError as error:
            return b"", str(error)


def _only(name: str, headers: Iterable[tuple[str, str]]) -> str:
    """Empty if the header is repeated, as when a proxy adds its value to one that the client forged."""
    values = [value for header, value in headers if header == name]
    return values[0].strip() if len(values) == 1 else ""


def read_origin(text: str) -> str:
    """As a browser would spell it. Raises ValueError."""
    origin = text.lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise ValueError(f"{text!r} must be like https://app.example, with no path or wildcard, or * alone.")
    scheme = origin.partition(":")[0]
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(scheme, ""))


def _parse_keys(data: bytes, file: Path) -> dict[str, Caller]:
    """A line is a key with its options, blank, or a comment. No message quotes one."""
    keys: dict[str, Caller] = {}
    for number, line in enumerate(data.splitlines(), start=1):
        line = line.strip()
        if not line or line.startswith(b"#"):
            continue
        key, *words = re.split(r"[ \t]+", line.decode("ascii", errors="replace"))
        options = dict(word.split("=", 1) for word in words if _KEY_OPTION.fullmatch(word))
        if not _KEY.fullmatch(key) or len(options) < len(words):
            raise StartupError(
                f"Line {number} of --api-key-file {file} is not KEY [name=NAME] [max-priority=N] "
                "[max-running=N], with each option once and max-running at least 1. Save the file as UTF-8, "
                "with each key and name in printable ASCII with no spaces."
            )
        caller = Caller.named(options["name"]) if "name" in options else Caller(f"key {_digest(key)}")
        if "max-priority" in options:
            caller = replace(caller, max_priority=max(int(options["max-priority"]), _LEAST_PRIORITY))
        if "max-running" in options:
            caller = replace(caller, max_running=int(options["max-running"]))
        if vars(keys.setdefault(key, caller)) != vars(caller):
            raise StartupError(
                f"Line {number} of --api-key-file {file} repeats a key under another name, or other limits."
            )
    if not keys:
        raise StartupError(f"--api-key-file {file} holds no key, so nobody could call. Add one.")
    return keys


def read_pem(flag: str, file: Path) -> bytes:
    data = _read(flag, file)
    if b"-----BEGIN " not in data:
        raise StartupError(f"{flag} {file} is not in PEM format: it has no -----BEGIN line in ASCII.")
    return data


def _read(flag: str, file: Path) -> bytes:
    try:
        return file.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise StartupError(f"Cannot read {flag} {file}: {error.strerror}.") from error


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
