"""The digests of the schema and of the permissions.

Each is the SHA-256 of a JSON array of two objects with sorted keys, whose members are encoded once and kept.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Final

import msgspec

from sqlgate.catalog.document import Entry

Member = tuple[int, str, int, object]
"""Which of the two objects it is in, its key, its owner, and its value. Of two with one key, the later owner counts."""
_Encoded = tuple[int, str, int, bytes]
_PIECE: Final = 512  # members that are hashed at once, during which other threads run
_encode: Final = msgspec.json.Encoder(order="sorted").encode


def digest_of(value: object) -> str:
    return hashlib.sha256(_encode(value)).hexdigest()


def members_of(entries: Mapping[int, Entry]) -> tuple[list[Member], list[Member]]:
    """What these entries put in the schema's digest, and in that of the permissions."""
    schema: list[Member] = []
    permissions: list[Member] = []
    for oid, entry in entries.items():
        for name, digest, grants, _ in entry.objects:
            permissions.append((0, name, oid, grants))
            if digest is not None:
                schema.append((0, name, oid, digest))
        if relation := entry.lasting:
            schema.append((1, relation.full_name, oid, entry.definitions(relation)))
            permissions.append((1, relation.full_name, oid, entry.grants(relation)))
    return schema, permissions


def _encoded(members: Iterable[Member]) -> list[_Encoded]:
    return [(part, key, owner, _encode({key: value})[1:-1]) for part, key, owner, value in members]


class Digest:
    def __init__(self, members: list[_Encoded]) -> None:
        self._members = members

    @classmethod
    def of(cls, members: Iterable[Member]) -> "Digest":
        return cls(sorted(_encoded(members)))

    def changed(self, removed: Iterable[Member], added: Iterable[Member]) -> "Digest":
        old, new = set(_encoded(removed)), set(_encoded(added))
        if old == new:
            return self
        members = self._members.copy()
        for member in old - new:
            del members[bisect_left(members, member)]
        for member in sorted(new - old):
            members.insert(bisect_left(members, member), member)
        return Digest(members)

    @cached_property
    def text(self) -> str:
        digest, split = hashlib.sha256(b"[{"), bisect_left(self._members, (1,))
        for members, ending in ((self._members[:split], b"},{"), (self._members[split:], b"}]")):
            texts = list({key: text for _, key, _, text in members}.values())
            for start in range(0, len(texts), _PIECE):
                digest.update(b"," * bool(start))
                digest.update(b",".join(texts[start : start + _PIECE]))
            digest.update(ending)
        return digest.hexdigest()
