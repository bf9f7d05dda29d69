"""Binds an approval to the values of the settings that a session may lack: pg_trgm's, and those the policy lists.

SHOW fails on one that does not exist, and nothing lists a session's custom ones. So the names that the agent sets are
noted, and their values are read with each measurement of a write.
"""

from collections.abc import Mapping
from typing import Final

import msgspec

from sqlgate.admission import settings
from sqlgate.admission.permit import Statement
from sqlgate.admission.pins import in_ascii
from sqlgate.admission.privacy.filter_types import has_trigrams
from sqlgate.catalog.defaults import TRIGRAMS
from sqlgate.errors import OVER_LIMIT, Refusal
from sqlgate.integrity.snapshot import Row
from sqlgate.session.block import Block
from sqlgate.session.parts import Parts, Stage
from sqlgate.sql.grammar import quote_text
from sqlgate.wire import messages

_MAX_NAMES: Final = 1000
_VALUES: Final = f"""SELECT pg_catalog.json_object_agg(name, pg_catalog.current_setting(name, true))::pg_catalog.text
    FROM pg_catalog.unnest(pg_catalog.array_cat(ARRAY[%s]::pg_catalog.text[],
        pg_catalog.string_to_array(pg_catalog.current_setting('{settings.LISTED_AT_STARTUP}', true), ' '))) AS name"""


class ListedSettings(Stage):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._names = set(TRIGRAMS)
        self._rows: list[Row] = []

    def note(self, statement: Statement) -> None:
        """Before a statement that may change settings runs."""
        admission = statement.admission
        values = messages.parameters(statement.bound)[0] if admission.bound_settings and statement.bound else []
        numbers = (each.name for each in admission.bound_settings if each.changes and isinstance(each.name, int))
        bound = (value.decode("latin-1").lower() for n in numbers for value in values[n - 1 : n] if value)
        names = self._names | set(settings.listed_among(self._context.agent, (*admission.setting_names, *bound)))
        if len(names) > _MAX_NAMES + len(TRIGRAMS):
            message = f"a session can use at most {_MAX_NAMES} of the settings that the policy lists"
            raise Refusal("limit.settings", message, "Open another connection.", OVER_LIMIT)
        self._names = names

    def request(self, block: Block) -> None:
        context = self._context
        if block.proposal and block.unjudged and (context.agent.settings or has_trigrams(context.catalog)):
            names = ", ".join(in_ascii(quote_text(name), context.catalog) for name in self._names)
            self._rows = self._upstream.run_once((_VALUES % names).encode())

    def add_to(self, block: Block) -> None:
        """Once the server has answered."""
        rows, self._rows = self._rows, []
        if rows and block.proposal:
            values: Mapping[str, str | None] = msgspec.json.decode(self._context.decode(rows[0][0]))
            block.proposal.add_settings(sorted((n, v) for n, v in values.items() if v and v != TRIGRAMS.get(n)))
