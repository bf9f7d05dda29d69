"""An agent inherits from the roles that it names: grants and guards add up, and its own values win."""

from typing import Any, TypeVar

from pydantic import BaseModel

from sqlgate.policy.fields import both, stronger

Model = TypeVar("Model", bound=BaseModel)


def inherit(base: Model, own: Model) -> Model:
    given = {name: _merged(name, getattr(base, name), getattr(own, name)) for name in own.model_fields_set}
    return base.model_copy(update=given)


def _merged(name: str, base: Any, own: Any) -> Any:
    if name == "jwt":
        return own
    if isinstance(base, BaseModel) and isinstance(own, BaseModel):
        return inherit(base, own)
    if isinstance(own, dict):
        return base | {key: _entry(name, base[key], value) if key in base else value for key, value in own.items()}
    if isinstance(own, tuple):
        return tuple(dict.fromkeys((*base, *own)))
    return base | own if isinstance(base, frozenset) and isinstance(own, frozenset) else own


def _entry(name: str, base: Any, own: Any) -> Any:
    if name in ("hours", "pinned_settings"):
        return own
    if name == "masks":
        return stronger(base, own)
    return both(base, own) if name in ("row_filters", "checks") else _merged(name, base, own)
