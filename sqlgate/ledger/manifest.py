"""The signed list of chains, keys and pruned history, by which a verifier knows what must exist."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Struct, json

from sqlgate.ledger.checkpoints import GENESIS, VERSION, Head, Signer, first_head, read_head
from sqlgate.ledger.files import Damage, LedgerError, failing_as, locked, replace
from sqlgate.ledger.layout import Layout

_SIGNED_PREFIX = b"sqlgate manifest 1 "


class Key(Struct):
    public: str
    endorsement: str = ""  # by the key before it


class Chain(Struct):
    first: int = 1  # earlier records were pruned
    prev: str = GENESIS  # the `prev` of that record
    details_first: int = 1  # earlier details were pruned
    anchor: Head | None = None  # the head at the last key rotation: a retired key cannot rewrite up to here


class Manifest(Struct):
    v: int
    keys: list[Key]  # numbered from 1; the last is current
    chains: dict[str, Chain]

    def signed(self, head: Head) -> bool:
        known = head.v == VERSION and 1 <= head.key <= len(self.keys)
        return known and _is_valid(self.keys[head.key - 1].public, head.signature, head.message)


def _is_valid(public: str, signature: str, message: bytes) -> bool:
    try:
        raw = bytes.fromhex(signature)
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(public)).verify(raw, message)
    except (InvalidSignature, ValueError):
        return False
    return raw.hex() == signature


def _endorsed(number: int, public: str) -> bytes:
    return f"sqlgate key {VERSION} {number} {public}".encode()


def _read_public_key(path: Path) -> str:
    with failing_as("read the ledger's public key"):
        content = path.read_bytes()
    try:
        key = pem.load_pem_public_key(content)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise LedgerError(f"{path} is not an Ed25519 public key in PEM form")
    return key.public_bytes_raw().hex()


def load(layout: Layout, public_key: Path | None = None) -> Manifest:
    """The manifest, once its signature is traced back to the public key."""
    path = layout.manifest
    trusted = _read_public_key(public_key or layout.public_key)
    try:
        body, _, signature = path.read_bytes().partition(b"\n")
        manifest = json.decode(body, type=Manifest)
    except FileNotFoundError:
        raise Damage(path, "the manifest is missing") from None
    except ValueError as error:
        raise Damage(path, f"the manifest is damaged: {error}") from None
    publics = [key.public for key in manifest.keys]
    if trusted not in publics:
        raise Damage(path, "the ledger was not signed with this public key")
    for index in range(publics.index(trusted) + 1, len(publics)):
        key = manifest.keys[index]
        if not _is_valid(publics[index - 1], key.endorsement, _endorsed(index + 1, key.public)):
            raise Damage(path, f"key {index + 1} is not endorsed by the key before it")
    if not _is_valid(publics[-1], signature.decode("latin-1"), _SIGNED_PREFIX + body):
        raise Damage(path, "the manifest's signature is wrong")
    if manifest.v != VERSION:
        raise LedgerError(f"{path} has format version {manifest.v}, and this sqlgate reads {VERSION}")
    return manifest


def signed_head(layout: Layout, manifest: Manifest, chain: str) -> Head:
    head = read_head(layout.head(chain))
    if not manifest.signed(head):
        raise Damage(layout.head(chain), "the head's signature is wrong")
    return head


def current_signer(layout: Layout, manifest: Manifest) -> Signer:
    path = layout.private_key(len(manifest.keys))
    try:
        key = pem.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey) or _public(key) != manifest.keys[-1].public:
        raise LedgerError(f"{path} is not the private key of this ledger")
    return Signer(len(manifest.keys), key, path)


@contextmanager
def editing(layout: Layout) -> Iterator[Manifest]:
    """Change the manifest under its lock. The first use makes it, and the key pair."""
    with locked(layout.lock("ledger.manifest")):
        if not layout.public_key.exists() and not layout.segments():
            _create(layout)
        manifest = load(layout)
        before = json.encode(manifest)
        yield manifest
        if json.encode(manifest) != before:
            _save(layout, manifest)


def register(layout: Layout, chain: str) -> tuple[Head, Signer]:
    """The head of a chain, which is begun if it is new, and the key to go on with."""
    with editing(layout) as manifest:
        signer = current_signer(layout, manifest)
        if chain not in manifest.chains:
            if chain in layout.segments():
                raise Damage(layout.manifest, f"chain {chain} exists but is not listed")
            replace(layout.head(chain), first_head(chain, signer).file_content)
            manifest.chains[chain] = Chain()
        return signed_head(layout, manifest, chain), signer


def rotate_key(layout: Layout) -> Manifest:
    """Make a new key, endorsed by the old one, whose private half is then deleted."""
    with editing(layout) as manifest:
        old = current_signer(layout, manifest)
        for name, chain in manifest.chains.items():
            chain.anchor = signed_head(layout, manifest, name)
        public = _public(_new_key(layout, old.number + 1))
        manifest.keys.append(Key(public, old.sign(_endorsed(old.number + 1, public))))
    for number in range(1, len(manifest.keys)):
        layout.private_key(number).unlink(missing_ok=True)
    return manifest


def _public(key: Ed25519PrivateKey) -> str:
    return key.public_key().public_bytes_raw().hex()


def _new_key(layout: Layout, number: int) -> Ed25519PrivateKey:
    key = Ed25519PrivateKey.generate()
    content = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    replace(layout.private_key(number), content)
    return key


def _create(layout: Layout) -> None:
    key = _new_key(layout, 1)
    _save(layout, Manifest(VERSION, [Key(_public(key))], {}))
    # Last, because its presence says that the ledger exists.
    content = key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    replace(layout.public_key, content)


def _save(layout: Layout, manifest: Manifest) -> None:
    body = json.encode(manifest)
    signature = current_signer(layout, manifest).sign(_SIGNED_PREFIX + body)
    replace(layout.manifest, body + b"\n" + signature.encode())
