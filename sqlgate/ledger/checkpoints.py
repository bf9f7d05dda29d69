"""Checkpoints sign a chain from within. A head repeats the latest signature outside it."""

import time
from hashlib import sha256
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import Struct, json

from sqlgate.ledger.files import Damage
from sqlgate.ledger.records import CopyData, End, Event, Record, Result, Statement, Verdict

VERSION = 1
GENESIS = "0" * 64  # the `prev` of a chain's first record
HEAD_SIZE = 512  # one disk sector, so that it is overwritten whole or not at all
SIGNATURE_FIELD = b',"signature":"'

Position = tuple[int, int]  # a segment and a byte offset in it


class Checkpoint(Record, tag="checkpoint"):
    """Signs every byte of the chain up to its own signature."""

    key: int
    details_size: int  # of this segment's details file
    unsettled: tuple[Position, ...] = ()  # allowed verdicts with no End yet
    signature: str = ""


AnyRecord = Statement | Result | CopyData | Verdict | End | Event | Checkpoint
decode_record = json.Decoder(AnyRecord).decode


class Head(Struct, frozen=True, forbid_unknown_fields=True):
    """A checkpoint's signature and where to find it. A new chain's head has `seq` 0."""

    v: int
    chain: str
    seq: int
    at: int
    digest: str  # of the checkpoint's line, up to its signature
    key: int
    signature: str
    segment: int
    offset: int

    @property
    def message(self) -> bytes:
        return _message(self.chain, self.seq, self.at, self.digest)

    @property
    def file_content(self) -> bytes:
        return json.encode(self).ljust(HEAD_SIZE - 1) + b"\n"


class Signer(Struct, frozen=True):
    number: int
    key: Ed25519PrivateKey
    path: Path

    def sign(self, message: bytes) -> str:
        return self.key.sign(message).hex()


def _message(chain: str, seq: int, at: int, digest: str) -> bytes:
    return f"sqlgate head {VERSION} {chain} {seq} {at} {digest}".encode()


def first_head(chain: str, signer: Signer) -> Head:
    at = time.time_ns() // 1000
    signature = signer.sign(_message(chain, 0, at, GENESIS))
    return Head(VERSION, chain, 0, at, GENESIS, signer.number, signature, 1, 0)


def seal(chain: str, checkpoint: Checkpoint, position: Position, signer: Signer) -> tuple[bytes, Head]:
    """The signed line of a checkpoint, and its head."""
    body = json.encode(checkpoint)[:-1]
    digest = sha256(body).hexdigest()
    signature = signer.sign(_message(chain, checkpoint.seq, checkpoint.at, digest))
    head = Head(VERSION, chain, checkpoint.seq, checkpoint.at, digest, signer.number, signature, *position)
    return b'%b%b%b"}' % (body, SIGNATURE_FIELD, signature.encode()), head


def head_of(chain: str, line: bytes, position: Position) -> Head | None:
    """The head that a line claims to be, if it is a well-formed checkpoint."""
    try:
        record = decode_record(line)
    except ValueError:
        return None
    if not isinstance(record, Checkpoint):
        return None
    body, _, ending = line.rpartition(SIGNATURE_FIELD)
    if ending != record.signature.encode() + b'"}':
        return None
    digest = sha256(body).hexdigest()
    return Head(record.v, chain, record.seq, record.at, digest, record.key, record.signature, *position)


def read_head(path: Path) -> Head:
    try:
        # The writer overwrites it in place, so one read may see parts of two heads.
        content = path.read_bytes()
        while content != (content := path.read_bytes()):
            pass
        head = json.decode(content, type=Head)
    except FileNotFoundError:
        raise Damage(path, "the signed head is missing") from None
    except ValueError as error:
        raise Damage(path, f"the signed head is damaged: {error}") from None
    if head.v != VERSION or head.file_content != content or head.chain != path.stem:
        raise Damage(path, f"this is not a version {VERSION} head of {path.stem}")
    return head
