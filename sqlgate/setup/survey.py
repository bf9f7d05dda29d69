"""What setting up needs to know beyond the catalog: a role's powers, and what extensions own."""

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Final

import msgspec

from sqlgate.catalog.model import FIRST_USER_OID, Catalog, Relation
from sqlgate.catalog.reader import CatalogReader
from sqlgate.sql.grammar import quote_text
from sqlgate.wire.conninfo import Upstream
from sqlgate.wire.upstream import connect

_QUERY: Final = f"""SELECT convert_to(json_build_object(
    'role', asked.name, 'exists', me.oid IS NOT NULL, 'database', current_database(),
    'comment', coalesce(shobj_description(me.oid, 'pg_authid'), ''),
    'attributes', ARRAY(SELECT DISTINCT attribute FROM pg_roles r, LATERAL (VALUES
            ('SUPERUSER', r.rolsuper), ('CREATEROLE', r.rolcreaterole), ('CREATEDB', r.rolcreatedb),
            ('REPLICATION', r.rolreplication), ('BYPASSRLS', r.rolbypassrls)) AS listed (attribute, held)
        WHERE held AND pg_has_role(me.oid, r.oid, 'MEMBER') ORDER BY 1),
    'built_in_roles', ARRAY(SELECT rolname FROM pg_roles r
        WHERE rolname ~ '^pg_' AND pg_has_role(me.oid, r.oid, 'MEMBER') ORDER BY 1),
    'owned', ARRAY(SELECT oid::int8 FROM pg_class
        WHERE oid >= {FIRST_USER_OID} AND pg_has_role(me.oid, relowner, 'MEMBER')),
    'privileges', (SELECT coalesce(json_object_agg(c.oid, ARRAY(
            SELECT privilege
            FROM unnest('{{SELECT,INSERT,UPDATE,DELETE,TRUNCATE,REFERENCES,TRIGGER}}'::text[]) AS privilege
            WHERE CASE WHEN privilege IN ('DELETE', 'TRUNCATE', 'TRIGGER')
                THEN has_table_privilege(me.oid, c.oid, privilege)
                ELSE has_any_column_privilege(me.oid, c.oid, privilege) END)), '{{}}')
        FROM pg_class c WHERE c.oid >= {FIRST_USER_OID} AND relkind IN ('r', 'p', 'v', 'm', 'f')),
    'readable', ARRAY(SELECT oid::int8 FROM pg_class WHERE oid >= {FIRST_USER_OID} AND relkind IN ('r', 'p')
        AND has_table_privilege(me.oid, oid, 'SELECT') AND has_schema_privilege(me.oid, relnamespace, 'USAGE')),
    'in_closed_schemas', ARRAY(SELECT oid::int8 FROM pg_class WHERE oid >= {FIRST_USER_OID} AND relkind IN ('r', 'p')
        AND NOT has_schema_privilege(me.oid, relnamespace, 'USAGE')),
    'in_extensions', ARRAY(SELECT objid::int8 FROM pg_depend
        WHERE classid = 'pg_class'::regclass AND deptype = 'e'
        UNION SELECT c.oid::int8 FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE nspname <> 'public' AND n.oid IN (
                SELECT objid FROM pg_depend WHERE classid = 'pg_namespace'::regclass AND deptype = 'e')
            OR nspname ~ '^_timescaledb_' OR relname ~ '^(compress)?_hyper_[0-9]+_[0-9]+_chunk$'),
    'row_secured', ARRAY(SELECT oid::int8 FROM pg_class WHERE relrowsecurity),
    'arguments', (SELECT coalesce(json_object_agg(oid, proargtypes::oid[]::int8[]), '{{}}')
        FROM pg_proc WHERE oid >= {FIRST_USER_OID})
    )::text, 'UTF8')
    FROM asked LEFT JOIN pg_roles me ON rolname = asked.name"""


class Survey(msgspec.Struct):
    """Numbers are OIDs. A role has the powers of every role that it can become."""

    role: str
    exists: bool
    database: str
    comment: str
    attributes: list[str]
    built_in_roles: list[str]
    owned: set[int]
    privileges: dict[int, set[str]]
    readable: set[int]
    """The tables whose every column it may select, in a schema that it may use."""
    in_closed_schemas: set[int]
    in_extensions: set[int]
    row_secured: set[int]
    arguments: dict[int, list[int]]


def tables_of(catalog: Catalog) -> list[Relation]:
    """The database's own tables and views, by name."""
    found = (relation for relation in catalog.defined.relations if relation.kind in "rpvmf")
    return sorted(found, key=lambda table: (table.schema != "public", table.schema, table.name))


async def survey_with(reader: CatalogReader, role: str | None = None) -> Survey:
    """Of the named role, or else of the one that is logged in."""
    name = "current_user" if role is None else quote_text(role)
    ((document,),) = await reader.connection.fetch(f"WITH asked (name) AS (SELECT {name}::name) {_QUERY}")
    return msgspec.json.decode(document or b"", type=Survey)


def read_survey(upstream: Upstream) -> tuple[Catalog, Survey]:
    async def read() -> tuple[Catalog, Survey]:
        with contextlib.closing(CatalogReader(upstream)) as reader:
            return await reader.refresh(), await survey_with(reader)

    return asyncio.run(read())


def read_surveys(upstream: Upstream, roles: Iterable[str]) -> tuple[Catalog, dict[str, Survey]]:
    async def read() -> tuple[Catalog, dict[str, Survey]]:
        with contextlib.closing(CatalogReader(upstream)) as reader:
            return await reader.refresh(), {role: await survey_with(reader, role) for role in roles}

    return asyncio.run(read())


def read_search_path(upstream: Upstream) -> str:
    """The one that an agent's session starts with. The catalog's connection pins another."""

    async def read() -> str:
        link = await connect(upstream, {"application_name": "sqlgate", "client_encoding": "UTF8"})
        with contextlib.closing(link.channel):
            ((path,),) = await link.fetch("SHOW search_path")
        return (path or b"").decode()

    return asyncio.run(read())
