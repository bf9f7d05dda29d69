"""What is kept in memory and what has gone to a temporary file give the same answers as a plain list."""

import random

import pytest
from msgspec import json

from sqlgate.ledger import read_ahead
from sqlgate.ledger.records import End
from sqlgate.replay import spool


@pytest.mark.parametrize("memory", [0, 700, 1 << 20])
def test_records_read_ahead(monkeypatch, memory):
    monkeypatch.setattr(read_ahead, "MEMORY_BYTES", memory)
    chance, index, known = random.Random(memory), read_ahead.ReadAhead(), []
    for seq in range(1, 600):
        after = chance.choice([0, chance.randrange(seq)])
        record = End(chance.choice("abc"), 1, "committed", after, seq=seq)
        index.add(record.connection, record, json.encode(record))
        known.append(record)
        if seq % 100 == 0:
            index.forget(seq - 30)
            known = [each for each in known if each.seq >= seq - 30]
        key, since, until = chance.choice("abcd"), max(seq - chance.randrange(40), 0), seq + 3 - chance.randrange(20)
        later = [each for each in known if each.connection == key and each.seq > since]
        assert index.first(key, since) == next((each for each in later if each.after < since), None)
        assert index.last(key, since, until) == next((each for each in later[::-1] if each.seq < until), None)
    index.close()


@pytest.mark.parametrize("memory", [0, 60, 1 << 20])
def test_open_transactions(monkeypatch, memory):
    monkeypatch.setattr(spool, "MEMORY_BYTES", memory)
    chance, items, known = random.Random(memory), spool.Spool(), []
    for number in range(600):
        key, after = chance.choice("abc"), chance.choice([0, chance.randrange(20)])
        if chance.random() < 0.8:
            known.append((key, chance.randrange(1, 20), number))
            items.put(*known[-1])
        else:
            items.drop(key, after)
            known = [each for each in known if each[0] != key or each[1] <= after]
        assert list(items.items(key, after)) == [item for of, seq, item in sorted(known) if of == key and seq > after]
    items.close()
