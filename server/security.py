"""Who may call: the TLS files and the bearer keys, which both transports share."""

import codecs
import hashlib
import hmac
import ssl
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .errors import StartupError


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


class Security:
    def __init__(self, tls: Tls | None = None, keys: Iterable[str] = ()) -> None:
        self.tls = tls
        # Digests have one length, so that a comparison's time says nothing of a key's.
        self._digests = [_digest(key) for key in keys]

    def admits(self, authorization: str) -> bool:
        """Takes the value of the `authorization` header. With no keys, everyone is admitted."""
        if not self._digests:
            return True
        scheme, _, key = authorization.partition(" ")
        offered = _digest(key.strip())
        matches = sum(hmac.compare_digest(offered, digest) for digest in self._digests)
        return matches > 0 and scheme.lower() == "bearer"


def read_keys(file: Path) -> list[str]:
    """One key a line. Blank lines and those that start with # are not keys."""
    keys = []
    for number, line in enumerate(_read("--api-key-file", file).splitlines(), start=1):
        key = line.strip()
        if not key or key.startswith(b"#"):
            continue
        if not all(0x21 <= byte <= 0x7E for byte in key):
            raise StartupError(
                f"Line {number} of --api-key-file {file} is not a key. Save the file as UTF-8, with one key "
                "a line, in printable ASCII with no spaces."
            )
        keys.append(key.decode())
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


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()
