from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from support.twins import DENIED, FORBIDDEN_READ, MASS_DELETE, ROLLED_BACK, TICKETS
from support.waiting import eventually


def agree(twins, work, **options):
    def connected(url):
        with psycopg.connect(url, **options) as connection:
            return work(connection)

    return twins.agree(connected)


@pytest.mark.parametrize("binary", [False, True])
def test_prepared_statements(twins, binary):
    def work(connection):
        query = "SELECT *, order_total(id) FROM customers WHERE id = %s"
        return [connection.execute(query, [n], binary=binary).fetchone() for n in range(1, 9)]

    assert agree(twins, work)[0][1] == "Ada Visser"


@pytest.mark.parametrize("autocommit", [False, True])
def test_a_pipeline_of_reads_and_writes(twins, autocommit):
    def work(connection):
        with connection.pipeline():
            before = connection.execute("SELECT count(*) FROM scratch")
            for n in range(20):
                connection.execute("INSERT INTO scratch VALUES (%s, 'piped')", [n])
            after = connection.execute("SELECT count(*) FROM scratch")
            return after.fetchone()[0] - before.fetchone()[0]

    assert agree(twins, work, autocommit=autocommit) == 20


def test_executemany(twins):
    def work(connection):
        cursor = connection.cursor()
        cursor.executemany("INSERT INTO scratch VALUES (%s) RETURNING id", [[1], [2], [3]], returning=True)
        return [(cursor.fetchone()[0], cursor.nextset()) for _ in range(3)]

    assert agree(twins, work) == [(1, True), (2, True), (3, None)]


@pytest.mark.parametrize("form", ["text", "binary"])
def test_copy_both_ways(twins, form):
    rows = [(n, f"línea\t{n}") for n in range(1000, 1200)]

    def work(connection):
        with connection.cursor().copy(f"COPY scratch FROM STDIN (FORMAT {form})") as copy:
            copy.set_types(["int4", "text"])
            for row in rows:
                copy.write_row(row)
        query = "SELECT DISTINCT * FROM scratch WHERE id >= 1000 ORDER BY id"
        with connection.cursor().copy(f"COPY ({query}) TO STDOUT (FORMAT {form})") as copy:
            copy.set_types(["int4", "text"])
            return list(copy.rows())

    assert agree(twins, work) == rows


def test_a_server_cursor_scrolls_and_outlives_its_transaction(twins):
    def work(connection):
        with connection.cursor("held", scrollable=True, withhold=True) as cursor:
            cursor.execute("SELECT id FROM tickets WHERE id > %s ORDER BY id", [10])
            first = cursor.fetchmany(2)
            connection.commit()
            cursor.scroll(100)
            return [*first, cursor.fetchone()]

    assert agree(twins, work) == [(11,), (12,), (113,)]


def test_cancel(twins):
    sleeping = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = %s"
    with psycopg.connect(twins.url, autocommit=True) as connection, ThreadPoolExecutor() as pool:
        running = pool.submit(connection.execute, "SELECT pg_sleep(25)")
        eventually(lambda: twins.guarded.value(sleeping, [twins.guarded.name]))
        connection.cancel_safe()
        with pytest.raises(psycopg.errors.QueryCanceled, match="user request"):
            running.result()
        assert connection.execute("SELECT 1").fetchone() == (1,)


@pytest.mark.parametrize(("statement", "sqlstate"), [(FORBIDDEN_READ, DENIED), (MASS_DELETE, ROLLED_BACK)])
def test_a_refusal_undoes_its_pipeline(twins, statement, sqlstate):
    with psycopg.connect(twins.url, autocommit=True, channel_binding="require") as connection:
        with pytest.raises(psycopg.Error) as refused, connection.pipeline():
            connection.execute("INSERT INTO tickets (id) VALUES (1000)")
            connection.execute(statement)
        assert refused.value.sqlstate == sqlstate
        assert connection.execute("SELECT count(*) FROM tickets").fetchone() == (TICKETS,)
