"""SQL for roles that can do what a policy allows and little else: a second wall behind the gate."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sqlgate.catalog.model import Relation
from sqlgate.setup.needs import Needs
from sqlgate.setup.survey import Survey, tables_of
from sqlgate.sql.grammar import quote_name, quote_text

_OURS = "Made by sqlgate grants, which keeps it in step with the policy."
_HEADER = """\
-- A least-privilege role for sqlgate. Review this, then run it in the guarded database as a superuser,
-- or as an owner who has CREATEROLE. Globs cover today's tables: print it again after adding one.
-- Functions and triggers run as this role unless they are SECURITY DEFINER. If one reads a table that the
-- policy does not list, add that table to `side_effects` with "select"."""


class AgentRole(NamedTuple):
    """A role that some agents' statements run as."""

    agents: list[str]
    needs: Needs
    survey: Survey
    is_in_policy: bool


def grants_script(needs: Needs, survey: Survey, agent_roles: Iterable[AgentRole] = ()) -> str:
    """For the surveyed roles, which are created if they do not exist. The first is the one that the gate logs in as."""
    role = _name(survey.role)
    sections = [[_HEADER], ["BEGIN;"], _login_role(needs, survey, role), *_privileges(needs, survey, role)]
    for each in agent_roles:
        # An application's own role, such as Supabase's `authenticated`, may need what no agent does.
        is_shared = each.survey.exists and each.survey.comment != _OURS
        sections += [_agent_role(each, role), *_privileges(each.needs, each.survey, _name(each.survey.role), is_shared)]
    return "\n\n".join(filter(None, map("\n".join, [*sections, ["COMMIT;"]])))


def grants_to_read(tables: Sequence[Relation], survey: Survey) -> str:
    """On one line."""
    role = _name(survey.role)
    schemas = sorted({table.schema for table in tables if table.oid in survey.in_closed_schemas})
    usage = f"GRANT USAGE ON SCHEMA {', '.join(map(_name, schemas))} TO {role}; " if schemas else ""
    return f"{usage}GRANT SELECT ON TABLE {', '.join(map(_relation, tables))} TO {role};"


def bypass_of_row_security(survey: Survey) -> str:
    return f"ALTER ROLE {_name(survey.role)} BYPASSRLS;"


def _login_role(needs: Needs, survey: Survey, role: str) -> Iterator[str]:
    if not survey.exists:
        yield "-- Afterwards give it a password, with psql's \\password, and name it in `upstream`."
        yield f"CREATE ROLE {role} LOGIN;"
    on_database = "CONNECT, TEMPORARY" if needs.temporary_tables else "CONNECT"
    on_database += ", CREATE" * needs.creates_schemas
    yield f"GRANT {on_database} ON DATABASE {_name(survey.database)} TO {role};"
    if needs.must_bypass_row_security(survey) and "BYPASSRLS" not in survey.attributes:
        yield "-- To keep the changed rows of tables with row security, while every agent has a `database_role`:"
        yield f"-- {bypass_of_row_security(survey)}"


def _agent_role(wanted: AgentRole, login_role: str) -> Iterator[str]:
    agents, needs, survey, is_in_policy = wanted
    role = _name(survey.role)
    yield f"-- The statements of {', '.join(agents)} run as this role."
    if not is_in_policy:
        yield f"-- Afterwards add to that agent in the policy: database_role = {json.dumps(survey.role)}"
    if not survey.exists:
        yield f"CREATE ROLE {role} NOLOGIN;"
        yield f"COMMENT ON ROLE {role} IS {quote_text(_OURS)};"
    yield f"GRANT {role} TO {login_role};"
    if needs.temporary_tables:
        yield f"GRANT TEMPORARY{', CREATE' * needs.creates_schemas} ON DATABASE {_name(survey.database)} TO {role};"


def _privileges(needs: Needs, survey: Survey, role: str, is_shared: bool = False) -> list[Iterable[str]]:
    relations = needs.catalog.relations
    revoked = [
        f"{'-- ' * is_shared}REVOKE {_listed(privileges)} ON TABLE {_relation(relations[oid])} FROM {role};"
        for oid, privileges in needs.surplus(survey).items()
    ]
    return [
        (
            f"GRANT {_listed(privileges)} ON SCHEMA {_name(schema)} TO {role};"
            for schema, privileges in sorted(needs.schemas.items())
        ),
        ["-- Others may use this role. If none does, run these too."] * (is_shared and bool(revoked)) + revoked,
        _relations(needs, role),
        _functions(needs, survey, role),
        _caveats(needs, survey, role),
    ]


def _relations(needs: Needs, role: str) -> Iterator[str]:
    relations = needs.catalog.relations
    for oid in sorted(needs.relations, key=lambda oid: (relations[oid].kind == "S", relations[oid].full_name)):
        kind = "SEQUENCE" if relations[oid].kind == "S" else "TABLE"
        yield f"GRANT {_listed(needs.relations[oid])} ON {kind} {_relation(relations[oid])} TO {role};"


def _functions(needs: Needs, survey: Survey, role: str) -> Iterator[str]:
    for oid in sorted(needs.functions & survey.arguments.keys()):
        function = needs.catalog.functions[oid]
        types = (needs.catalog.types[argument] for argument in survey.arguments[oid])
        arguments = ", ".join(_name(type_.schema, type_.name) for type_ in types)
        yield f"GRANT EXECUTE ON ROUTINE {_name(function.schema, function.name)}({arguments}) TO {role};"


def _caveats(needs: Needs, survey: Survey, role: str) -> Iterator[str]:
    tables = [table for table in tables_of(needs.catalog) if table.oid not in survey.owned]
    if to_own := [table for table in tables if table.oid in needs.ownership]:
        yield "-- The policy allows `alter` or `drop` on these, which Postgres lets only the owner do."
        yield "-- An owner can do anything to its table, so for these the gate would be the only wall."
        yield from (f"-- ALTER TABLE {_relation(table)} OWNER TO {role};" for table in to_own)
    for table in tables:
        if table.oid in survey.row_secured and table.oid in needs.relations:
            yield f"-- {_relation(table)} has row security: the role sees only what its policies allow."


def _listed(privileges: Iterable[str]) -> str:
    return ", ".join(sorted(privileges))


def _relation(relation: Relation) -> str:
    return _name(relation.schema, relation.name)


def _name(*parts: str) -> str:
    """Always one printable line, so that a name can neither end a comment nor steer a terminal."""
    return ".".join(quote_name(part) if part.isprintable() else _escaped(part) for part in parts)


def _escaped(part: str) -> str:
    return "U&" + quote_name("".join(c if c.isprintable() and c != "\\" else f"\\+{ord(c):06X}" for c in part))
