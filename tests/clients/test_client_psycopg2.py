import contextlib
import io

import pytest
from support import installed
from support.twins import DENIED, FORBIDDEN_READ, MASS_DELETE, ROLLED_BACK, TICKETS

psycopg2 = installed.module("psycopg2")
extras = installed.module("psycopg2.extras")


def test_batches_copy_and_a_named_cursor(twins):
    def work(url):
        with contextlib.closing(psycopg2.connect(url)) as connection:
            connection.set_session(isolation_level="REPEATABLE READ")
            cursor, copied = connection.cursor(), io.StringIO()
            extras.execute_values(cursor, "INSERT INTO scratch VALUES %s", [(1, "it's"), (2, "a \\ b")])
            extras.execute_batch(cursor, "UPDATE scratch SET id = id + 10 WHERE id = %s", [[1], [2]])
            cursor.copy_from(io.StringIO("13\tcopied\n"), "scratch")
            connection.commit()
            cursor.copy_to(copied, "scratch")
            with connection.cursor("named") as named:
                named.itersize = 20
                named.execute("SELECT * FROM customers ORDER BY id")
                return copied.getvalue(), list(named)

    copied, customers = twins.agree(work)
    assert copied == "11\tit's\n12\ta \\\\ b\n13\tcopied\n"
    assert len(customers) == 50


def test_refusals(twins):
    with contextlib.closing(psycopg2.connect(twins.url)) as connection:
        cursor = connection.cursor()
        for statement, sqlstate in ((FORBIDDEN_READ, DENIED), (MASS_DELETE, ROLLED_BACK)):
            with pytest.raises(psycopg2.Error) as refused, connection:
                cursor.execute(statement)
            assert refused.value.pgcode == sqlstate
        cursor.execute("SELECT count(*) FROM tickets")
        assert cursor.fetchone() == (TICKETS,)
