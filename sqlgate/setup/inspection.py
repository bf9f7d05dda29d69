"""Samples a database's own tables, and says which of their columns look private."""

import asyncio
import contextlib
from dataclasses import dataclass, field

from rich.console import Console
from rich.progress import track

from sqlgate.catalog.model import Catalog, Relation
from sqlgate.scanning import presidio
from sqlgate.scanning.discovery import Classifier, Suspect
from sqlgate.scanning.sampling import Sampler
from sqlgate.setup.survey import Survey, tables_of
from sqlgate.wire.conninfo import Upstream


@dataclass(frozen=True)
class Inspection:
    """By OID. It holds no sampled value."""

    suspects: dict[int, list[Suspect]] = field(default_factory=dict)
    unsampled: dict[int, str] = field(default_factory=dict)
    unreadable: dict[int, frozenset[str]] = field(default_factory=dict)


def own_tables(catalog: Catalog, survey: Survey) -> list[Relation]:
    """Partitions go by their parent."""
    return [t for t in tables_of(catalog) if not (t.is_partition or t.temporary or t.oid in survey.in_extensions)]


def inspect(upstream: Upstream, catalog: Catalog, tables: list[Relation], rows: int, seconds: float) -> Inspection:
    async def read() -> Inspection:
        found = Inspection()
        classifier = Classifier(catalog, presidio.Recognizers() if presidio.is_installed() else None)
        with contextlib.closing(await Sampler.open(upstream, catalog, rows, seconds)) as sampler:
            # Views last: a slow one must not use up the tables' time.
            in_order = sorted(tables, key=lambda table: table.kind == "v")
            for table in track(in_order, "Sampling tables", console=Console(stderr=True)):
                sample = await sampler.sample(table)
                found.suspects[table.oid] = classifier.suspects(table, sample)
                found.unreadable[table.oid] = sample.unreadable
                if sample.problem:
                    found.unsampled[table.oid] = sample.problem
        return found

    return asyncio.run(read())
