"""A request shows what is true now, and its approval covers no larger loss."""

import pytest

FILL = "INSERT INTO applied SELECT 'x' FROM generate_series(1, {})"
CODE = "CREATE FUNCTION one() RETURNS int RETURN 1; "


@pytest.mark.parametrize("sql", ["DROP TABLE applied", "ALTER TABLE applied DROP name", f"{CODE}TRUNCATE applied"])
def test_a_loss_that_has_grown_is_asked_for_again(site, sql):
    def shown(request):
        return next(line for line in site.lines(request) if line.startswith("data: "))

    empty = site.held(sql)
    site.owner.execute(FILL.format(50))
    some = site.held(sql)
    assert " 50 rows of applied" in shown(some)
    assert site.request(empty)["status"] == "superseded"
    site.approve(some)
    site.owner.execute(FILL.format(5000))
    many = site.held(sql)
    assert any(words in str(site.lines(many)) for words in ("over 2,000 rows of applied", "applied (at least 2,000"))
    site.approve(many)
    site.owner.execute(FILL.format(5000))
    site.agent.execute(sql)


@pytest.mark.parametrize("fill", ["INSERT INTO applied VALUES ('1')", f"DO $$BEGIN {FILL.format(5)}; END$$"])
def test_rows_that_the_script_adds_itself_need_no_second_approval(site, fill):
    site.approve(site.held(sql := f"{CODE}{fill}; DROP TABLE applied"))
    site.agent.execute(sql)


def test_a_copy_is_shown_only_while_the_agent_sends_it_and_as_not_bound(site):
    copied = site.held("CREATE TABLE kept AS TABLE applied; DROP TABLE applied")
    assert "not bound: the agent may leave out or change: CREATE TABLE kept AS TABLE applied" in site.lines(copied)
    assert not any("kept" in line for line in site.lines(site.held("DROP TABLE applied")))
    assert site.request(copied)["status"] == "superseded"


def test_a_table_is_not_shown_with_its_size_after_it_was_emptied(site):
    lines = site.lines(site.held("TRUNCATE plans"))
    assert "data: 300 rows of plans are lost" in lines
    assert "lock: ACCESS EXCLUSIVE on plans, which stops reads and writes" in lines
