"""Finds the few lines that a record's id stands for, without decoding those round them."""

import re
from collections.abc import Generator
from contextlib import closing
from typing import Final

from msgspec import json

from sqlgate.ledger.reader import ChainReader, Line, Place
from sqlgate.ledger.records import End, Event, Record, Statement, Verdict

_ID: Final = re.compile(r"(.*):([0-9]{1,18})(?:\.[0-9]+)?")
_RESTART: Final = b'{"kind":"event","event":"start"'

Lines = Generator[Line | None, None, None]


def lines_for(reader: ChainReader, record_id: str, whole: bool = False) -> tuple[Place, Lines] | None:
    """From where outcomes must be worked out, and the lines that may match: the record, or a verdict's statements.

    With `whole`, a statement too stands for all of its transaction's.
    """
    if not (found := _line_of(reader, record_id)):
        return None
    place, line = found
    record = reader.decode(line)
    if isinstance(record, Statement | Verdict) and record.transaction:
        place = _beginning(reader, record) or place
        if whole or isinstance(record, Verdict):
            return place, _statements(reader, place, record)
    return place, (only for only in [line])


def record_at(reader: ChainReader, record_id: str) -> tuple[Place, Record] | None:
    """With a place from which its outcome can be worked out."""
    if not (found := _line_of(reader, record_id)):
        return None
    place, record = found[0], reader.decode(found[1])
    if isinstance(record, Statement) and record.transaction:  # a COMMIT is recorded after its verdict
        place = _beginning(reader, record) or place
    return place, record


def _line_of(reader: ChainReader, record_id: str) -> tuple[Place, Line] | None:
    named = _ID.fullmatch(record_id)
    if not named or named[1] != reader.chain or (seq := int(named[2])) < reader.segments()[0]:
        return None
    place = reader.place_of(seq)
    with closing(reader.lines(place)) as lines:
        line = next((line for line in iter(lines.__next__, None) if line[1] == seq), None)
    return (place, line) if line else None


def _field(name: str, value: object) -> bytes:
    return json.encode({name: value})[1:-1]


def _beginning(reader: ChainReader, record: Statement | Verdict) -> Place | None:
    """The first record of its transaction. Segments are read backwards, up to one that shows what came before."""
    connection = _field("connection", record.connection)
    transaction = re.compile(rb'"transaction":%d\b' % record.transaction)
    found = None
    for segment in reversed([segment for segment in reader.segments() if segment <= record.seq]):
        offset, has_begun = 0, False
        with closing(reader.lines(segment)) as lines:
            for line in iter(lines.__next__, None):
                its_segment, seq, text = line
                if its_segment != segment or seq > record.seq:
                    break
                if connection in text:
                    if transaction.search(text):
                        found = Place(segment, seq, offset)
                        break
                    if not has_begun:
                        other = reader.decode(line)
                        has_begun = not isinstance(other, Event) or other.event == "login"
                offset += len(text)
        if has_begun:
            break
    return found


def _statements(reader: ChainReader, start: Place, member: Statement | Verdict) -> Lines:
    connection = _field("connection", member.connection)
    with closing(reader.lines(start)) as lines:
        for line in iter(lines.__next__, None):
            if connection not in line[2] and not line[2].startswith(_RESTART):
                continue
            match reader.decode(line):
                case Statement(transaction=member.transaction):
                    yield line
                case Statement() | End(after=0) | Event(event="logout" | "start") if line[1] > member.seq:
                    return
