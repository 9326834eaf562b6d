"""A certificate authority, and what it signs for 127.0.0.1."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class Authority:
    """`file` is its own certificate."""

    def __init__(self, folder, name):
        self._folder = folder
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string(f"CN={name}")
        self.file = self._sign(name, self._key, x509.BasicConstraints(ca=True, path_length=None))

    def issue(self, name, passphrase=None):
        """Returns the certificate's file and its key's."""
        key, key_file = ec.generate_private_key(ec.SECP256R1()), self._folder / f"{name}.key"
        lock = (
            serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
        )
        key_file.write_bytes(
            key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, lock)
        )
        return self._sign(
            name, key, x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
        ), key_file

    def _sign(self, name, key, extension):
        now, day = datetime.now(UTC), timedelta(days=1)
        subject = x509.Name.from_rfc4514_string(f"CN={name}")
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        certificate = builder.add_extension(extension, critical=True).sign(self._key, hashes.SHA256())
        file = self._folder / f"{name}.pem"
        file.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
        return file
