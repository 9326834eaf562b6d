"""Who may call, and who is calling: the TLS files, keys and origins, which both transports share."""

import codecs
import hashlib
import json
import re
import ssl
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .errors import CallError, Code, StartupError, quote

_NAME_BYTES = 1024  # of a caller that a header names
_KEY_LINE = re.compile(rb"(?!name=)(?P<key>[!-~]+)(?:[ \t]+name=(?P<name>[!-~]+))?")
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

    @classmethod
    def named(cls, name: str) -> "Caller":
        return cls(f"name {name}")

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
        # By digest, so that the time that a look-up takes says nothing of any key.
        self._keys = {_digest(key): caller for key, caller in (keys or {}).items()}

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


def read_keys(file: Path) -> dict[str, Caller]:
    """A line is `KEY [name=NAME]`, blank, or a comment. No message quotes one."""
    keys: dict[str, Caller] = {}
    for number, line in enumerate(_read("--api-key-file", file).splitlines(), start=1):
        line = line.strip()
        if not line or line.startswith(b"#"):
            continue
        if not (entry := _KEY_LINE.fullmatch(line)):
            raise StartupError(
                f"Line {number} of --api-key-file {file} is not KEY or KEY name=NAME. Save the file as "
                "UTF-8, with each key and name in printable ASCII with no spaces."
            )
        key, name = entry["key"].decode(), entry["name"]
        caller = Caller.named(name.decode()) if name else Caller(f"key {_digest(key)}")
        if keys.setdefault(key, caller) != caller:
            raise StartupError(f"Line {number} of --api-key-file {file} repeats a key under another name.")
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
