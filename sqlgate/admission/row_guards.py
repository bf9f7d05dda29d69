"""A check that counts rows or ids in a setting of the transaction, and fails the statement at a bound."""

import re
from typing import Final, NamedTuple

from sqlgate.errors import OVER_LIMIT, Refusal

GRANTED_ROWS: Final = "sqlgate.granted_rows"
"""A setting that the gate makes, and the agent cannot: the inserts that the session's token allows."""
_FAILURE: Final = re.compile(rb"sqlgate: over (\d{1,19}) (rows|ids)")


class RowGuard(NamedTuple):
    what: str
    most: int
    oid: int
    """Of the table or the sequence, each of which has its own count."""
    sequences: tuple[int, ...] | None = None
    """Those of the table, if a row that its statement skips leaves nothing behind but the ids that it drew."""

    @property
    def counted(self) -> str:
        return _number(self._setting)

    @property
    def _setting(self) -> str:
        return f"'sqlgate.counted_{self.what}_{self.oid}'"

    def check(self) -> str:
        """Counts one. True, or an error."""
        counted = f"pg_catalog.int8pl({self.counted}, 1)::pg_catalog.text"
        before, after = self.around()
        return f"{before}pg_catalog.set_config({self._setting}, {counted}, true){after}"

    def check_in_turn(self) -> str:
        """For a place that each row passes just before it is inserted. One that wasted nothing is not counted."""
        if self.sequences is None:
            return self.check()
        counters = [f"tuples_inserted({self.oid})", f"tuples_updated({self.oid})"]
        counters += [f"blocks_fetched({oid})" for oid in self.sequences]
        now = ", ' ', ".join(f"pg_catalog.pg_stat_get_xact_{counter}" for counter in counters)
        last = f"'sqlgate.counted_at_{self.oid}'"
        tests = [
            f"pg_catalog.texteq(pg_catalog.concat(pg_catalog.current_setting({last}, true)),"
            f" pg_catalog.set_config({last}, pg_catalog.concat({now}), true))",
            "pg_catalog.current_setting('track_counts')::pg_catalog.bool",
        ]
        if self.sequences:  # ids that come from a cache move no counter
            tests.append(
                "NOT EXISTS (SELECT FROM pg_catalog.pg_sequence s WHERE pg_catalog.int8gt(s.seqcache, 1) AND s.seqrelid"
                f" OPERATOR(pg_catalog.=) ANY ('{{{','.join(map(str, self.sequences))}}}'::pg_catalog.oid[]))"
            )
        return f"CASE WHEN {' AND '.join(tests)} THEN true ELSE {self.check()} END"

    def around(self) -> tuple[str, str]:
        """Makes a number true, or an error. The error's text is volatile, or the planner would raise it."""
        granted = _number(f"'{GRANTED_ROWS}'")
        return "CASE WHEN pg_catalog.int8le(", (
            f"::pg_catalog.int8, pg_catalog.int8pl({self.most}, {granted})) THEN true ELSE pg_catalog.concat("
            f"'sqlgate: over {self.most} {self.what} at ', pg_catalog.clock_timestamp())::pg_catalog.bool END"
        )


def _number(setting: str) -> str:
    return f"pg_catalog.concat('0', pg_catalog.current_setting({setting}, true))::pg_catalog.int8"


def refusal_for(message: bytes, sent: bytes) -> Refusal | None:
    """If this error of the server's is that of a check in the text that was sent."""
    if not (found := _FAILURE.search(message)) or found[0] not in sent:
        return None
    most, what = int(found[1]), found[2]
    did = f"draw more than {most} ids from sequences" if what == b"ids" else f"try to insert more than {most} rows"
    hint = "Do it in smaller transactions, leave out rows that are already there, or ask the owner."
    return Refusal(
        "threshold.insert", f"rolled back: the transaction would {did}, over its insert limits", hint, OVER_LIMIT
    )
