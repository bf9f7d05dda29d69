from support import installed
from support.twins import FORBIDDEN_READ, MASS_DELETE, TICKETS, engine_at

SQLDatabase = installed.module("langchain_community.utilities.sql_database").SQLDatabase


def test_table_info_and_queries(twins):
    installed.module("psycopg2")

    def work(url):
        # LangChain sets the schema with a parameter, which only psycopg2 can send.
        with engine_at(url, "psycopg2") as engine:
            database = SQLDatabase(engine, schema="public", include_tables=["customers", "orders"])
            database.run("UPDATE orders SET note = 'seen' WHERE id = 1")
            return database.get_table_info(), database.run("SELECT note FROM orders WHERE id = 1")

    info, note = twins.agree(work)
    assert "CREATE TABLE public.orders" in info
    assert "Ada Visser" in info
    assert note == "[('seen',)]"


def test_sample_rows_come_only_from_allowed_tables(twins):
    with engine_at(twins.url) as engine:
        info = SQLDatabase(engine).get_table_info()
    assert "Ada Visser" in info
    assert "CANARY-payments" not in info


def test_refusals_come_back_as_text_for_the_model(twins):
    with engine_at(twins.url) as engine:
        database = SQLDatabase(engine, include_tables=["tickets"])
        assert "permission denied" in database.run_no_throw(FORBIDDEN_READ)
        assert "HINT" in database.run_no_throw(MASS_DELETE)
        assert database.run("SELECT count(*) FROM tickets") == f"[({TICKETS},)]"
