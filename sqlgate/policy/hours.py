"""When an operation is allowed: weekdays and times of day, as in "mon-fri 09:00-17:00"."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Final, Self

_DAYS: Final = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_TIMES: Final = re.compile(r"(\d\d?)(?::(\d\d))?-(\d\d?)(?::(\d\d))?$")
_WHOLE_DAY: Final = 24 * 60


@dataclass(frozen=True, slots=True)
class Period:
    text: str
    days: frozenset[int]
    start: int  # minutes after midnight
    end: int  # exclusive; one before `start` is on the next day

    @classmethod
    def parse(cls, given: object) -> Self:
        text = re.sub(r"\s*[-\u2013]\s*", "-", str(given).strip().lower())
        times = _TIMES.search(text)
        start, end = (_minutes(*times.group(n, n + 1)) for n in (1, 3)) if times else (0, _WHOLE_DAY)
        ranges = re.findall(r"[^\s,]+", text[: times.start()] if times else text)
        if start == end or not (times or ranges):
            raise ValueError(f'expected days, times or both, as in "mon-fri 09:00-17:00", not {given!r}')
        return cls(text, frozenset(day for days in ranges or ["mon-sun"] for day in _days(days)), start, end)

    def includes(self, moment: datetime) -> bool:
        minute, day = moment.hour * 60 + moment.minute, moment.weekday()
        if self.start < self.end:
            return day in self.days and self.start <= minute < self.end
        return (day in self.days and minute >= self.start) or ((day - 1) % 7 in self.days and minute < self.end)


def _minutes(hour: str, minute: str | None) -> int:
    if int(minute or 0) > 59 or (minutes := int(hour) * 60 + int(minute or 0)) > _WHOLE_DAY:
        raise ValueError(f"{hour}:{minute or '00'} is not a time of day")
    return minutes


def _days(text: str) -> list[int]:
    first, last = (_day(name) for name in (text.partition("-")[0], text.rpartition("-")[2]))
    return [(first + step) % 7 for step in range((last - first) % 7 + 1)]


def _day(name: str) -> int:
    for number, day in enumerate(_DAYS):
        if len(name) >= 3 and day.startswith(name):
            return number
    raise ValueError(f'{name!r} is not a weekday: write a period as in "mon-fri 09:00-17:00"')
