"""The verdict on doing something at a given moment."""

from collections.abc import Iterable
from datetime import datetime
from zoneinfo import ZoneInfo

from sqlgate.errors import Refusal
from sqlgate.policy.hours import Period
from sqlgate.policy.model import Agent


def spelt(periods: Iterable[Period]) -> str:
    return " or ".join(period.text for period in periods) or "never"


def judge_hours(agent: Agent, operations: Iterable[str], now: float) -> Refusal | None:
    moment, asked = datetime.fromtimestamp(now, ZoneInfo(agent.time_zone)), set(operations)
    for operation, periods in agent.hours.items():
        if operation in asked and not any(period.includes(moment) for period in periods):
            allowed = f"{operation} is allowed {spelt(periods)} ({agent.time_zone})"
            return Refusal(
                "hours", f"permission denied: {allowed}, and it is {moment:%a %H:%M}", "Try again within those hours."
            )
    return None
