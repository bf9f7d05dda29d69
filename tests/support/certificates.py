"""Certificate authorities that last for one test run."""

import datetime
import ipaddress
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

DAY = datetime.timedelta(days=1)


class Identity(NamedTuple):
    cert: Path
    key: Path


class Authority:
    """`root` is the file to trust, and `server` an identity for localhost and 127.0.0.1."""

    def __init__(self, folder):
        self._folder = folder
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name(f"Test authority {folder.name}")
        self.root = self._sign("root", self._name, self._key, x509.BasicConstraints(True, None)).cert
        self.server = self.issue("localhost", x509.IPAddress(ipaddress.ip_address("127.0.0.1")))

    def issue(self, name, *other_names, digest=hashes.SHA256):
        """An identity for a host, or for a database role."""
        names = x509.SubjectAlternativeName([x509.DNSName(name), *other_names])
        return self._sign(name, _name(name), ec.generate_private_key(ec.SECP256R1()), names, digest)

    def revocation_list(self, identity):
        now = datetime.datetime.now(datetime.UTC)
        serial = x509.load_pem_x509_certificate(identity.cert.read_bytes()).serial_number
        entry = x509.RevokedCertificateBuilder(serial, now - DAY).build()
        revoked = x509.CertificateRevocationListBuilder(self._name, now - DAY, now + DAY, [], [entry])
        path = identity.cert.with_suffix(".crl")
        path.write_bytes(revoked.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM))
        return path

    def _sign(self, stem, subject, key, extension, digest=hashes.SHA256):
        now = datetime.datetime.now(datetime.UTC)
        certificate = (
            x509.CertificateBuilder(
                self._name, subject, key.public_key(), x509.random_serial_number(), now - DAY, now + DAY
            )
            .add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
            .sign(self._key, digest())
        )
        identity = Identity(self._folder / f"{stem}.crt", self._folder / f"{stem}.key")
        identity.cert.write_bytes(certificate.public_bytes(Encoding.PEM))
        identity.key.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        identity.key.chmod(0o600)
        return identity


def _name(common_name):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
