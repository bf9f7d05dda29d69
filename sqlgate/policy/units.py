"""Counts, sizes, durations and addresses as people write them. Bad input raises ValueError."""

import ipaddress
import re
from decimal import Decimal

UNLIMITED = "unlimited"

_LARGEST = 10**18  # fits the 64-bit counters of Postgres and SQLite
_WHOLE = r"[0-9]{1,30}|[1-9][0-9]{0,2}(?:[,_ \xa0\u202f][0-9]{3}){1,10}"
_AMOUNT = rf"({_WHOLE})\s*([A-Za-z]*)"
_BYTES = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": 1024**power for power, prefix in enumerate("kmgt", 1) for suffix in ("b", "ib")
}
_MILLISECONDS = {
    spelling: length
    for length, spellings in (
        (1, "ms"),
        (1000, "s sec second seconds"),
        (60_000, "m min minute minutes"),
        (3_600_000, "h hour hours"),
        (86_400_000, "d day days"),
    )
    for spelling in spellings.split()
}
_LONGEST_DAYS = 36_500


def is_unlimited(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() == UNLIMITED)


def parse_count(value: object) -> int:
    return _parse_amount(value, {"": 1}, 'a whole number, such as 500 or "10,000"')


def parse_size(value: object) -> int:
    """Bytes. As in Postgres, 1kB is 1024 of them."""
    return _parse_amount(value, _BYTES, 'a size in whole B, kB, MB, GB or TB, such as "16MB"')


def parse_sum(value: object) -> Decimal:
    expected = 'an amount, such as 1000 or "2,500.50"'
    text = _text_of(f"{Decimal(str(value)):f}" if isinstance(value, float) else value, expected)
    if (found := re.fullmatch(rf"({_WHOLE})(\.[0-9]{{1,30}})?", text)) is None:
        raise ValueError(f"expected {expected}, not {value!r}")
    return Decimal(f"{_whole(found[1])}{found[2] or ''}")


def parse_duration(value: object) -> float:
    """Seconds. The unit is required, since a bare number means milliseconds to Postgres."""
    expected = 'a duration in whole ms, s, m, h or d, such as "30s" or "1h30m"'
    text = _text_of(value, expected)
    parts = re.findall(_AMOUNT, text) if re.fullmatch(rf"(?>{_AMOUNT}\s*)+", text) else []
    if not parts or any(unit.lower() not in _MILLISECONDS for _, unit in parts):
        raise ValueError(f"expected {expected}, not {value!r}")
    total = sum(_whole(digits) * _MILLISECONDS[unit.lower()] for digits, unit in parts)
    if not 0 < total <= _LONGEST_DAYS * _MILLISECONDS["d"]:
        raise ValueError(f"a duration must be over zero and at most {_LONGEST_DAYS}d, not {value!r}")
    return total / 1000


def parse_address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([^\]]+)\]|([\w.-]+)):([0-9]{1,5})", text.strip())
    if found is None or int(found[3]) > 65535:
        raise ValueError('expected host:port, such as "127.0.0.1:6543" or "[::1]:6543"')
    if found[1]:
        ipaddress.IPv6Address(found[1])
    return found[1] or found[2], int(found[3])


def format_count(count: int | None) -> str:
    return UNLIMITED if count is None else f"{count:,}"


def format_sum(amount: Decimal | None) -> str:
    if amount is None:
        return UNLIMITED
    whole, _, fraction = f"{amount:,f}".partition(".")
    return f"{whole}.{fraction.rstrip('0')}".removesuffix(".")


def for_json(value: object) -> object:
    """A sum becomes a number, or text where a number would lose digits. Anything else stays as it is."""
    if not isinstance(value, Decimal):
        return value
    return int(value) if value == int(value) else float(value) if Decimal(str(float(value))) == value else f"{value:f}"


def format_size(size: int | None) -> str:
    if size is None:
        return UNLIMITED
    for unit in ("TB", "GB", "MB", "kB"):
        if size and size % _BYTES[unit.lower()] == 0:
            return f"{size // _BYTES[unit.lower()]:,}{unit}"
    return f"{size:,}B"


def format_duration(seconds: float) -> str:
    total = round(seconds * 1000)
    unit = next(unit for unit in ("d", "h", "m", "s", "ms") if total % _MILLISECONDS[unit] == 0)
    return f"{total // _MILLISECONDS[unit]}{unit}"


def _parse_amount(value: object, units: dict[str, int], expected: str) -> int:
    found = re.fullmatch(_AMOUNT, _text_of(value, expected))
    if found is None or found[2].lower() not in units:
        raise ValueError(f"expected {expected}, not {value!r}")
    amount = _whole(found[1]) * units[found[2].lower()]
    if amount > _LARGEST:
        raise ValueError(f"{value!r} is too large")
    return amount


def _text_of(value: object, expected: str) -> str:
    if isinstance(value, bool):
        raise ValueError(f"expected {expected}, not {str(value).lower()}")
    if isinstance(value, float):
        raise ValueError(f"expected {expected}, not the decimal number {value}")
    text = str(value).strip()
    if text.startswith("-"):
        raise ValueError(f"expected {expected}, not the negative {text}")
    return text


def _whole(digits: str) -> int:
    return int(re.sub(r"\D", "", digits))


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
