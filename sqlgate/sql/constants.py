"""The one way to the value of a constant in a statement.

Statements that differ only in their constants share a verdict, which is right only if judging never looked at one.
"""

from sqlgate.sql.grammar import Node, strings

_KEEP_THE_TEXT = ("text", "varchar", "regclass")
_VALUES = (("sval", ""), ("ival", 0), ("fval", "0"), ("boolval", False))


def literal(node: Node) -> Node | None:
    """The constant that this is, under casts that cannot change it. That there is one is part of the shape."""
    while "TypeCast" in node:
        target = node["TypeCast"]["typeName"]
        *schema, name = strings(target["names"])
        if (
            name not in _KEEP_THE_TEXT
            or schema not in ([], ["pg_catalog"])
            or target.keys() & {"typmods", "arrayBounds"}
        ):
            return None
        node = node["TypeCast"]["arg"]
    return node.get("A_Const")


def is_true(node: Node) -> bool:
    """TRUE is a keyword, and so part of the shape."""
    return bool(node.get("A_Const", {}).get("boolval"))


def is_bit_string(node: Node) -> bool:
    """Its prefix, B or X, is part of the shape."""
    return "bsval" in node.get("A_Const", {})


class Constants:
    def __init__(self) -> None:
        self.were_read = False

    def note_read(self) -> None:
        """For what depends on a constant without taking it from the tree."""
        self.were_read = True

    def text(self, node: Node) -> str | None:
        """Of a constant in an expression. None for NULL, and for anything but a constant."""
        value = literal(node) or {}
        for key, absent in _VALUES:
            if key in value:
                self.note_read()
                return str(value[key].get(key, absent))
        return None

    def option(self, option: Node) -> str:
        """The lower-case value of a DefElem, in which the grammar does not tell a keyword from a string."""
        if "arg" not in option:
            return "on"
        self.note_read()
        ((kind, value),) = option["arg"].items()
        is_bare = kind in ("String", "Integer", "Boolean")
        return (str(next(iter(value.values()), 0)) if is_bare else self.text(option["arg"]) or "on").lower()
