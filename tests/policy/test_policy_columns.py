"""The spellings of `columns`, and how its lists add up."""

import pytest
from support.gate_judging import agent_of

from sqlgate.errors import SqlgateError
from sqlgate.policy.names import NamePattern


def test_lists_add_up_over_spellings_and_roles():
    agent = agent_of("""
        roles = "reader"
        columns = { docs = { update = "title" }, public.docs = { select = ['"createdAt"'] } }
        [roles.reader]
        columns.DOCS.select = ["ID"]
    """)
    lists = agent.columns[NamePattern.parse("docs")]
    assert (lists.select, lists.update, lists.insert) == ({"id", "createdAt"}, {"title"}, None)


@pytest.mark.parametrize("entry", ['{ select = ["*"] }', '{ select = ["a.b"] }', '{ delete = ["id"] }', '["id"]'])
def test_what_is_no_list_of_columns_is_rejected(entry):
    with pytest.raises(SqlgateError, match="columns"):
        agent_of(f"columns.docs = {entry}")
