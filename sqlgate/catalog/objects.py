"""What the gate knows of each relation, function, type, operator and cast."""

from typing import Final, NamedTuple

from msgspec import Struct

FIRST_USER_OID: Final = 16384
TEMP: Final = "pg_temp"


class Column(NamedTuple):
    name: str
    number: int
    type: int
    definition: str
    grants: str
    generated: bool


class Relation(Struct, order=True, gc=False):
    oid: int
    schema: str
    name: str
    kind: str
    temporary: bool
    is_partition: bool
    """Or a chunk of a hypertable."""
    filenode: int
    row_type: int
    storage: str
    grants: str
    columns: list[Column]
    access_method: str = ""
    """Of a table that is not a heap."""

    @property
    def full_name(self) -> str:
        return f"{self.schema}.{self.name}"

    @property
    def is_system(self) -> bool:
        return self.oid < FIRST_USER_OID

    @property
    def has_row_security(self) -> bool:
        return self.grants.endswith((" t f", " t t"))

    @property
    def forces_row_security(self) -> bool:
        """On its owner too."""
        return self.grants.endswith(" t t")

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.columns]


class Function(NamedTuple):
    oid: int
    schema: str
    name: str
    volatility: str
    fewest_arguments: int
    most_arguments: int
    first_argument: int
    returns: int
    extension: str
    is_part_of_type: bool  # a range's constructor
    # These are worked out for an extension's functions only.
    is_compiled: bool = True  # written in C, as are all the parts of an aggregate
    takes_text: bool = True  # an argument could hold SQL, or name a relation or a function
    takes_extension_type: bool = False


class Type(NamedTuple):
    oid: int
    schema: str
    name: str
    category: str
    base: int  # of a domain
    array: int


class Operator(NamedTuple):
    schema: str
    name: str
    function: int
    operands: list[int]


class Cast(NamedTuple):
    source: int
    target: int
    function: int
