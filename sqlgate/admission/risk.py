"""A statement's risk: named factors that add up to a score from 0 to 1."""

from typing import Final, NamedTuple

WEIGHTS: Final = {
    "mutating": 0.2,
    "critical": 0.4,  # deletes rows, or alters, drops or truncates
    "missing_where": 0.3,
    "sensitive_table": 0.15,
    "injection": 0.3,
    "new_table": 0.05,
    "new_shape": 0.05,
    "unusual_volume": 0.1,
}
_OF_WRITING: Final = ("mutating", "critical", "missing_where")
PER_REFUSAL: Final = 0.05
MAX_REFUSAL_WEIGHT: Final = 0.2


class Risk(NamedTuple):
    score: float
    factors: dict[str, float]

    def plus(self, refusals: int = 0, **present: object) -> "Risk":
        factors = self.factors | {name: WEIGHTS[name] for name, applies in present.items() if applies}
        if refusals:
            factors["recent_refusals"] = round(min(refusals * PER_REFUSAL, MAX_REFUSAL_WEIGHT), 2)
        return Risk(min(round(sum(factors.values()), 2), 1.0), factors)

    def as_read(self) -> "Risk":
        """Without what writing adds."""
        return Risk(0.0, {name: weight for name, weight in self.factors.items() if name not in _OF_WRITING}).plus()

    def __str__(self) -> str:
        factors = ", ".join(f"{name} {weight:g}" for name, weight in self.factors.items())
        return f"{self.score:g} ({factors})" if factors else "0"


NO_RISK: Final = Risk(0.0, {})
