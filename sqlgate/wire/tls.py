"""TLS contexts for both sides, and the certificate hash that SCRAM binds a login to."""

import functools
import hashlib
import ssl
from pathlib import Path
from typing import Final

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding

from sqlgate.errors import SqlgateError
from sqlgate.wire.conninfo import TlsOptions

ALPN: Final = "postgresql"


def end_point_binding(certificate: bytes) -> bytes | None:
    """RFC 5929's tls-server-end-point, which is undefined for a signature with no hash (Ed25519)."""
    try:
        algorithm = x509.load_der_x509_certificate(certificate).signature_hash_algorithm
    except (UnsupportedAlgorithm, ValueError):
        return None
    if algorithm is None:
        return None
    return hashlib.new("sha256" if algorithm.name in ("md5", "sha1") else algorithm.name, certificate).digest()


def _context(protocol: "ssl._SSLMethod") -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
    context.set_alpn_protocols([ALPN])
    return context


class ServerTls:
    """The gate's certificate, as shown to agents."""

    def __init__(self, cert: Path, key: Path) -> None:
        self.context = _context(ssl.PROTOCOL_TLS_SERVER)
        self.context.num_tickets = 0  # Postgres clients never resume a session
        try:
            leaf = x509.load_pem_x509_certificates(cert.read_bytes())[0]
        except OSError as error:
            raise SqlgateError(f"cannot read the TLS certificate {cert}: {error.strerror}") from None
        except ValueError:
            raise SqlgateError(f"{cert} is not a PEM certificate") from None
        try:
            # With no password given, OpenSSL would ask for an encrypted key's at the terminal.
            self.context.load_cert_chain(cert, key, password="")
        except ssl.SSLError as error:
            raise SqlgateError(f"{key} is not the unencrypted PEM key of {cert}: {error}") from None
        except OSError as error:
            raise SqlgateError(f"cannot read the TLS key {key}: {error.strerror}") from None
        self.binding = end_point_binding(leaf.public_bytes(Encoding.DER))


def client_context(options: TlsOptions) -> ssl.SSLContext:
    """The context toward the database. One serves every connection until one of its files changes."""
    files = (
        None if options.rootcert == "system" else _file("sslrootcert", options.rootcert, "root.crt"),
        _file("sslcrl", options.crl, "root.crl"),
        _file("sslcert", options.cert, "postgresql.crt"),
        _file("sslkey", options.key, "postgresql.key"),
    )
    try:
        return _client_context(options, files, tuple(file.stat().st_mtime_ns for file in files if file))
    except OSError as error:
        raise SqlgateError(f"cannot load {', '.join(str(file) for file in files if file)}: {error}") from None


def _file(keyword: str, given: str, default_name: str) -> Path | None:
    path = Path(given or f"~/.postgresql/{default_name}")
    try:
        path = path.expanduser()
        path.stat()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home
        if given:
            raise SqlgateError(f"cannot read the {keyword} file {given}") from None
        return None
    return path


@functools.lru_cache(maxsize=4)
def _client_context(options: TlsOptions, files: tuple[Path | None, ...], _modified: tuple[int, ...]) -> ssl.SSLContext:
    root, crl, cert, key = files
    context = _context(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = options.mode == "verify-full"
    if options.rootcert == "system":
        context.load_default_certs()
    elif root:  # as in libpq, a root certificate is checked under every sslmode
        context.load_verify_locations(root)
    elif options.mode.startswith("verify"):
        raise SqlgateError(f"sslmode={options.mode} needs sslrootcert: a file of certificates, or system")
    else:
        context.verify_mode = ssl.CERT_NONE
    if crl:
        context.load_verify_locations(crl)
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    if cert:
        context.load_cert_chain(cert, key, password=options.key_password)
    return context
