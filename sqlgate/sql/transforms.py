"""What a function or an operator leaves of a value, and so whether a mask can still be told in its result."""

import re
from typing import Final, Literal

Transform = Literal["keep", "pack", "repack", "unpack", "cut", "compute"]
"""The result holds the whole value; holds it as a member of a row, an array or JSON; has its members, give or take
some; is a member of it; is its start or its end; or is anything else."""

_BY_NAME: Final[dict[Transform, re.Pattern[str]]] = {
    "keep": re.compile(
        r"\|\||concat(_ws)?|format|upper|lower|initcap|[blr]trim|replace|reverse|normalize|unaccent|text|quote_\w+"
        r"|string_agg|array_to_string|(array_|row_)?to_jsonb?|jsonb_pretty|hstore|xmlagg"
        r"|min|max|any_value|lag|lead|(first|last|nth)_value"
    ),
    "pack": re.compile(r"array_agg|jsonb?_(object_)?agg\w*|jsonb?_build_(array|object)"),
    "repack": re.compile(
        r"#?-|array_(append|prepend|cat|remove)|[as]vals|hstore_to_\w+|jsonb?_(strip_nulls|set|object_keys)"
    ),
    "unpack": re.compile(r"->>?|unnest|each|jsonb?_(each|array_elements|populate_record|to_record)\w*"),
    "cut": re.compile(r"left|right|[lr]pad|substr(ing)?|split_part"),
}
DROP_NULLS: Final = frozenset({"concat", "concat_ws", "format"})
STARTS_AT: Final = {"substr": 1, "substring": 1, "split_part": 2}
"""These give the start of a value only if this argument is 1."""

OF_SYNTAX: Final[dict[str, Transform]] = {
    **dict.fromkeys(("RowExpr", "XmlExpr", "JsonObjectConstructor", "JsonArrayConstructor"), "pack"),
    **dict.fromkeys(("JsonArrayQueryConstructor", "JsonArrayAgg", "JsonObjectAgg"), "pack"),
    **dict.fromkeys(
        ("MinMaxExpr", "BoolExpr", "JsonIsPredicate", "JsonFuncExpr", "JsonTable", "RangeTableFunc"), "compute"
    ),
    "A_Indirection": "unpack",
}


def transform_of(name: str) -> Transform:
    return next((transform for transform, names in _BY_NAME.items() if names.fullmatch(name)), "compute")
