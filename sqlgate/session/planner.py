"""Has one statement planned without index scans. Bitmap scans use the same indexes, but give rows in stored order."""

from typing import Final

from sqlgate.session.internal import InternalStatement

_SAVED: Final = "sqlgate.planner"
_COSTS: Final = ("seq_page", "random_page", "cpu_tuple", "cpu_index_tuple", "cpu_operator")


def _current(name: str) -> str:
    return f"pg_catalog.current_setting('{name}')"


# Before 18, a kind of scan that is turned off only costs more. So the agent's settings must not make the others dearer.
_WANTED: Final = {
    **dict.fromkeys(("enable_indexscan", "enable_indexonlyscan"), "'off'"),
    **dict.fromkeys(("enable_bitmapscan", "enable_seqscan", "enable_sort"), "'on'"),
    **{f"{kind}_cost": f"LEAST({_current(f'{kind}_cost')}::pg_catalog.float8, 10)::pg_catalog.text" for kind in _COSTS},
}


def _setting(values: dict[str, str]) -> InternalStatement:
    calls = (f"pg_catalog.set_config('{name}', {value}, true)" for name, value in values.items())
    return InternalStatement(f"SELECT {', '.join(calls)}")


NO_INDEX_SCANS: Final = _setting({_SAVED: f"pg_catalog.concat_ws(' ', {', '.join(map(_current, _WANTED))})", **_WANTED})
AS_BEFORE: Final = _setting(
    {name: f"pg_catalog.split_part({_current(_SAVED)}, ' ', {place})" for place, name in enumerate(_WANTED, 1)}
)
