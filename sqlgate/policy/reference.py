"""The policy reference, from the model: `python -m sqlgate.policy.reference > docs/policy-reference.md`."""

from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from sqlgate.policy import units
from sqlgate.policy.model import Policy

_SIZES = ("bytes", "max_size", "max_statement_size")


def reference() -> str:
    intro = "# Policy reference\n\nGenerated from the model. [The policy](policy.md) explains how the keys work.\n"
    return "\n".join([intro, *_sections(Policy, "", set())])


def _sections(model: type[BaseModel], path: str, seen: set[type[BaseModel]]) -> Iterator[str]:
    seen.add(model)
    yield f"## {f'`[{path}]`' if path else 'Top level'}\n\n{model.__doc__}\n"
    yield "| Key | Default | Meaning |\n|---|---|---|"
    for key, field in model.model_fields.items():
        yield f"| `{key}` | {_default(key, field)} | {field.description} |"
    yield ""
    for key, field in model.model_fields.items():
        if (inner := _section_in(field.annotation)) and inner not in seen and key != "roles":
            name = f"{path}.{key}".lstrip(".") + ".NAME" * (get_origin(field.annotation) is dict)
            yield from _sections(inner, name, seen)


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _default(key: str, field: FieldInfo) -> str:
    value = field.default
    if field.is_required():
        return "required"
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    if key in _SIZES and value:
        return f'`"{units.format_size(value)}"`'
    if isinstance(value, float) and (value >= 1 or key in ("store_timeout", "lock_wait")):
        return f'`"{units.format_duration(value)}"`'
    if isinstance(value, int | float):
        return f"`{value:_}`"
    return f'`"{value}"`' if value and not isinstance(value, BaseModel) else ""


if __name__ == "__main__":
    print(reference(), end="")
