import pytest
from support.twins import FORBIDDEN_READ, MASS_DELETE, TICKETS, run

DESCRIBING = r"""
\d
\d customers
\d+ orders
\d+ events
\d+ order_totals
\d orders_id_seq
\d customers_pkey
\dt
\di
\dv
\ds
\dP
\df
\df+ order_total
\sf order_total
\sv order_totals
\dT+
\dn+
\dp
\du
\dx
\dD
\dd
\ddp
\dm
\dy
\dX
\dRp
"""


@pytest.fixture
def psql(pg_program):
    def run_script(url, script, *options):
        done = run(pg_program("psql"), "--no-psqlrc", "--file=-", *options, url, input=script)
        return done.stdout, done.stderr

    return run_script


def test_describing(twins, psql):
    shown, errors = twins.agree(lambda url: psql(url, DESCRIBING), "backup")
    assert "ERROR" not in errors
    assert "orders_customer_id_fkey" in shown


def test_describing_settings(twins, psql):
    shown, _ = twins.agree(lambda url: psql(url, "\\dconfig work_mem"))
    assert "4MB" in shown


def test_describing_a_table_with_few_rights(twins, psql):
    shown, errors = twins.agree(lambda url: psql(url, "\\d+ customers\n\\d orders"))
    assert not errors
    assert "customers_email_key" in shown


def test_copy_both_ways(twins, psql, tmp_path):
    file = tmp_path / "names.csv"
    script = rf"""
        \copy (SELECT id, name FROM customers ORDER BY id) TO '{file}' CSV HEADER
        \copy scratch FROM '{file}' CSV HEADER
        \copy scratch TO STDOUT
    """
    shown, _ = twins.agree(lambda url: psql(url, script))
    assert shown.startswith("COPY 50\nCOPY 50\n")
    assert "1\tAda Visser" in shown


def test_fetch_count(twins, psql):
    script = "SELECT id FROM tickets ORDER BY id;"
    shown, _ = twins.agree(lambda url: psql(url, script, "-At", "--set=FETCH_COUNT=70"))
    assert shown.split() == [str(n + 1) for n in range(TICKETS)]


def test_an_error_points_into_the_statement(twins, psql):
    _, errors = twins.agree(lambda url: psql(url, "SELECT 1 \\; SELECT name + 1 FROM customers;"))
    assert "LINE 1:" in errors


def test_on_error_rollback_keeps_the_transaction_through_refusals(twins, psql):
    script = f"""
        BEGIN;
        INSERT INTO scratch VALUES (901, 'before');
        {FORBIDDEN_READ};
        {MASS_DELETE};
        INSERT INTO scratch VALUES (902, 'after');
        SELECT (SELECT count(*) FROM tickets), count(*) FROM scratch WHERE id > 900;
        DELETE FROM scratch WHERE id > 900;
        COMMIT;
    """
    shown, errors = psql(twins.url, script, "-At", "--set=ON_ERROR_ROLLBACK=on", "--set=VERBOSITY=sqlstate")
    assert [line.split()[-1] for line in errors.splitlines()] == ["42501", "54000"]
    assert shown.splitlines()[-3:] == [f"{TICKETS}|2", "DELETE 2", "COMMIT"]
