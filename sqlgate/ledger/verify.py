"""Checks a ledger with its public key alone, and names the first record that is not as it was written."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from msgspec import Struct, json

from sqlgate.ledger import manifest as manifests
from sqlgate.ledger.checkpoints import Head, Position, decode_record, head_of
from sqlgate.ledger.commit_log import unrestored
from sqlgate.ledger.files import Damage, LedgerError
from sqlgate.ledger.layout import SEGMENT_NAME, Layout, reading, stored
from sqlgate.ledger.manifest import Manifest
from sqlgate.ledger.reader import ChainReader, Place
from sqlgate.ledger.records import VERSIONS, Kept
from sqlgate.ledger.row_checks import RowChecker


class Link(Struct, gc=False):
    """As much of a record as ties it to the others."""

    kind: str
    v: int
    seq: int
    prev: str
    at: int
    details: str = ""
    kept: Kept | None = None


ALWAYS_CHECKED = 100_000
"""So many records take a fraction of a second to verify, and are not worth skipping."""
decode_link = json.Decoder(Link).decode


@dataclass(frozen=True)
class SegmentEnd:
    seq: int
    hash: str
    at: int


@dataclass
class ChainReport:
    chain: str
    first: int = 1
    last: int = 0
    unsigned: int = 0  # records after the last checkpoint
    retired: int = 0  # records since a key rotation that only a retired key has signed
    torn_bytes: int = 0
    skipped: int = 0  # records before `since` that were not checked
    kept: int = 0  # transactions whose rows were checked
    unchecked: int = 0  # those whose rows have not expired, and were not checked
    damage: Damage | None = None
    segments: dict[int, SegmentEnd] = field(default_factory=dict)


class _Unproven(Damage):
    """The links hold but a signature does not, so the change may lie anywhere before."""


def verify(
    state_dir: Path,
    public_key: Path | None = None,
    *,
    details: bool = True,
    rows: bool = False,
    heads: Sequence[Head] = (),
    since: int = 0,
    on_segment: Callable[[], None] = lambda: None,
) -> list[ChainReport]:
    """A report per chain. Raises `Damage` for what belongs to no one chain.

    With `since`, only what `history` reads for that time is checked. A head proves that without what came before.
    With `rows`, so are the kept rows, unless this is a copy that has neither them nor their key.
    """
    layout = Layout(state_dir)
    if not (layout.manifest.exists() or layout.public_key.exists() or layout.segments()):
        raise LedgerError(f"there is no ledger in {state_dir}")
    while True:
        oldest = _oldest_segments(layout)
        found = oldest.keys() | {head.chain for head in heads}
        manifest = manifests.load(layout, public_key)
        if unlisted := found - manifest.chains.keys():
            raise Damage(layout.manifest, f"chain {min(unlisted)} is not listed")
        reports = [
            _verify_chain(layout, manifest, chain, details, rows and layout.has_rows, heads, since, on_segment)
            for chain in sorted(manifest.chains)
        ]
        if not any(report.damage for report in reports):
            return reports
        # A prune or a key rotation during the run can look like damage.
        if (_oldest_segments(layout), manifests.load(layout, public_key)) == (oldest, manifest):
            return reports


def _oldest_segments(layout: Layout) -> dict[str, int]:
    for path in (layout.root / "ledger").glob("*.jsonl*"):
        if not SEGMENT_NAME.fullmatch(path.name) and path.suffix != ".new":
            raise Damage(path, "this is not a segment of the ledger")
    return {chain: segments[0] for chain, segments in layout.segments().items()}


def _verify_chain(
    layout: Layout,
    manifest: Manifest,
    chain: str,
    details: bool,
    rows: bool,
    heads: Sequence[Head],
    since: int,
    on_segment: Callable[[], None],
) -> ChainReport:
    if path := unrestored(layout, chain):
        problem = "it lacks records that the commit log holds. After a power cut, `sqlgate serve` restores them"
        return ChainReport(chain, damage=Damage(path, problem))
    try:
        head = manifests.signed_head(layout, manifest, chain)
        kept = [other for other in heads if other.chain == chain]
        try:
            start = _start(ChainReader(layout, chain), head, since)
            return _Walk(layout, manifest, head, kept, details, rows, trusted=head.seq).run(on_segment, start)
        except _Unproven:
            return _Walk(layout, manifest, head, kept, details, rows, trusted=0).run(lambda: None)
    except Damage as damage:
        return ChainReport(chain, damage=damage)


def _start(reader: ChainReader, head: Head, since: int) -> Place | None:
    """None for the chain's beginning, which must match the manifest."""
    if not (since and (segments := reader.segments())):
        return None
    place = reader.place_at(since)
    return place if segments[0] + ALWAYS_CHECKED < place.seq <= head.seq else None


class _Walk:
    """One pass over a chain.

    The head's signature covers all before it, so earlier checkpoints, up to `trusted`, go unchecked:
    checking one costs as much as hashing forty records, and only helps to say where a change is.
    """

    def __init__(
        self, layout: Layout, manifest: Manifest, head: Head, kept: list[Head], details: bool, rows: bool, trusted: int
    ) -> None:
        self.layout, self.manifest, self.chain = layout, manifest, head.chain
        self.with_details, self.trusted = details, trusted
        self.rows = RowChecker(layout, head.chain) if rows else None
        self.rows_damage: Damage | None = None
        self.listed = listed = manifest.chains[head.chain]
        self.seq, self.hash = listed.first - 1, listed.prev
        self.signed, self.key = self.seq, head.key
        self.report = ChainReport(head.chain, listed.first)
        self.path = layout.records(head.chain, listed.first)
        self.path_before = self.path
        self.heads: dict[int, list[Head]] = {}
        for pinned in (head, *kept):
            if max(pinned.seq, 1) < listed.first:
                raise self.damage("a head names this record, but it was pruned", pinned.seq)
        for pinned in filter(None, (head, listed.anchor, *kept)):
            self.heads.setdefault(pinned.seq, []).append(pinned)
        self.required = max(self.heads)

    def damage(self, problem: str, seq: int, path: Path | None = None) -> Damage:
        return Damage(stored(path or self.path), problem, f"{self.chain}:{seq}")

    def run(self, on_segment: Callable[[], None], start: Place | None = None) -> ChainReport:
        segments = self.layout.segments().get(self.chain, [])
        if not start and segments and segments[0] < self.listed.first:
            # Left by an interrupted prune, or planted. Readers show them, so they must link up too.
            start = Place(segments[0], segments[0])
        if start:
            self.report.skipped = max(start.seq - self.listed.first, 0)
            segments, self.seq = segments[segments.index(start.segment) :], start.seq - 1
            with reading(self.layout.records(self.chain, start.segment)) as file, suppress(ValueError):
                file.seek(start.offset)
                self.hash = decode_link(file.readline()).prev
        for segment in segments:
            place = start if start and segment == start.segment else Place(segment, segment)
            if place.seq != self.seq + 1:
                following = self.layout.records(self.chain, segment).name
                raise self.damage(f"it is missing: the chain goes on only in {following}", self.seq + 1)
            self.path_before, self.path = self.path, self.layout.records(self.chain, segment)
            with_details = self.with_details and segment >= self.listed.details_first
            details = self.layout.details(self.chain, segment)
            try:
                with (
                    reading(self.path) as lines,
                    reading(details) if with_details else nullcontext() as entries,
                ):
                    lines.seek(place.offset)
                    if entries:
                        entries.seek(place.details_offset)
                    self.check_segment(place, lines, entries, is_last=segment == segments[-1])
            except Damage as damage:
                if damage.record:
                    raise
                raise self.damage(damage.problem, self.seq + 1, damage.path) from None
            on_segment()
        if self.seq < self.required:
            problem = f"it is missing or cut short: a signed head says that the chain reaches {self.required}"
            raise self.damage(problem, self.seq + 1)
        if self.rows_damage:
            raise self.rows_damage
        report, anchor = self.report, self.listed.anchor
        report.last, report.unsigned = self.seq, self.seq - self.signed
        if anchor and self.key < len(self.manifest.keys):
            report.retired = self.signed - anchor.seq
        return report

    def check_segment(
        self, place: Place, lines: Iterator[bytes], entries: Iterator[bytes] | None, is_last: bool
    ) -> None:
        segment, seq, previous, offset, at = place.segment, self.seq, self.hash, place.offset, 0
        heads, trusted, required = self.heads, self.trusted, self.required
        for whole in lines:
            if whole[-1] != 10:
                self.report.torn_bytes = len(whole)
                break
            line = whole[:-1]
            try:
                link = decode_link(line)
                if seq >= required:  # no head vouches that sqlgate wrote it
                    decode_record(line)
            except (ValueError, RecursionError) as error:
                raise self.damage(f"it is not a valid record: {error}", seq + 1) from None
            if link.seq != seq + 1 or link.prev != previous or link.v not in VERSIONS:
                raise self.broken_link(link, seq + 1, line, lines, (segment, offset))
            if link.details and entries:
                entry = next(entries, b"")
                if sha256(entry[:-1]).hexdigest() != link.details or entry[-1:] != b"\n":
                    if is_last and seq >= self.required and not entry.endswith(b"\n"):
                        self.report.torn_bytes = len(whole) + sum(map(len, lines))  # by a power cut
                        break
                    raise self.wrong_details(link, line, lines, (segment, offset))
            self.seq = seq = seq + 1
            if link.kept:
                self.check_rows(link, link.kept)
            if seq in heads or (seq > trusted and link.kind == "checkpoint"):
                self.check_signature(seq, line, (segment, offset))
            previous, at = sha256(line).hexdigest(), link.at
            offset += len(whole)
        if not is_last and self.report.torn_bytes:
            raise self.damage("it is cut short", seq + 1)
        if not is_last and entries and next(entries, b""):
            raise self.damage("details follow for no record", seq, self.layout.details(self.chain, segment))
        self.hash = previous
        self.report.segments[segment] = SegmentEnd(seq, previous, at)

    def check_rows(self, link: Link, kept: Kept) -> None:
        """Damage to them is told only if the chain is sound, since the change may be in the record."""
        if self.rows is None:
            self.report.unchecked += not kept.has_expired(time.time())
        elif self.rows_damage is None:
            try:
                self.report.kept += self.rows.check(link.seq, link.at, kept)
            except Damage as damage:
                self.rows_damage = damage

    def check_signature(self, seq: int, line: bytes, position: Position) -> None:
        claimed = head_of(self.chain, line, position)
        if not claimed or not self.manifest.signed(claimed):
            problem = f"its signature is missing or wrong: it or a record from {self.signed + 1} on was changed"
            raise _Unproven(stored(self.path), problem, f"{self.chain}:{seq}")
        if any(head != claimed for head in self.heads.get(seq, ())):
            raise self.damage("it differs from a signed head: the chain or that head was rewritten", seq)
        self.signed, self.key = seq, claimed.key

    def is_vouched_for(self, line: bytes, rest: Iterator[bytes], position: Position) -> bool:
        """Whether a line's own signature, or else the next record, shows it to be unchanged."""
        if claimed := head_of(self.chain, line, position):
            return self.manifest.signed(claimed)
        following = next(rest, b"")
        return not following or sha256(line).hexdigest().encode() in following

    def broken_link(self, link: Link, seq: int, line: bytes, rest: Iterator[bytes], position: Position) -> Damage:
        if link.seq != seq:
            return self.damage(f"it was removed, moved or changed: record {link.seq} is in its place", seq)
        if link.v not in VERSIONS:
            return self.damage(f"it has format version {link.v}, and this sqlgate reads up to {max(VERSIONS)}", seq)
        if seq == self.listed.first or not self.is_vouched_for(line, rest, position):
            return self.damage("it was changed: it does not link to the record before it", seq)
        path = self.path if position[1] else self.path_before
        return self.damage("it was changed: the next record holds another hash for it", seq - 1, path)

    def wrong_details(self, link: Link, line: bytes, rest: Iterator[bytes], position: Position) -> Damage:
        if not self.is_vouched_for(line, rest, position):
            return self.damage("it was changed: it fits neither its details nor the next record", link.seq)
        path = self.layout.details(self.chain, position[0])
        return self.damage("its details were changed or removed", link.seq, path)
