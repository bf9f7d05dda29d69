"""A script with several transactions is held before the first commits, or else is told where to resume."""

import pytest

FIRST = "BEGIN; CREATE TABLE first (id int); COMMIT; "


@pytest.mark.parametrize(
    ("ending", "resume"),
    [("COMMIT; BEGIN", "4 (BEGIN). "), ("COMMIT AND CHAIN", "4 (UPDATE plans SET seats = 2), behind a new BEGIN. ")],
)
def test_a_hold_says_what_its_query_has_committed(site, ending, resume):
    agent, rest = site.connect("reviewed"), "UPDATE plans SET seats = 2; COMMIT"
    error = site.refused(f"BEGIN; INSERT INTO applied VALUES ('1'); {ending}; {rest}", agent)
    told = error.diag.message_primary
    assert f"including its statement 3. Do not send that part again: resume at statement {resume}" in told
    assert "Nothing was changed" not in told and "the same again" not in told
    site.approve(told.split()[5].rstrip(":"))
    agent.execute(f"BEGIN; {rest}")
    assert site.value("SELECT (count(*), (SELECT min(seats) FROM plans))::text FROM applied") == "(1,2)"


def test_a_hold_says_that_its_pipeline_has_committed(site):
    def send(agent):
        with agent.pipeline():
            for sql in ("BEGIN", "INSERT INTO applied VALUES ('1')", "COMMIT", "DROP VIEW cheap"):
                agent.execute(sql)

    assert "has committed up to its last COMMIT" in str(site.refused(send))


def test_a_transaction_that_changed_nothing_is_not_counted_as_committed(site):
    script = "BEGIN; SELECT 1; COMMIT; BEGIN; INSERT INTO applied VALUES ('1'); ROLLBACK; DROP VIEW cheap"
    assert "Nothing was changed" in str(site.refused(script))
