import pytest
from support import installed
from support.twins import engine_at

pandas = installed.module("pandas")


def test_read_sql(twins):
    def work(url):
        with engine_at(url) as engine:
            chunks = pandas.read_sql("SELECT * FROM order_totals ORDER BY order_id", engine, chunksize=64)
            return pandas.concat(chunks).to_dict("list"), pandas.read_sql_table("orders", engine).to_csv()

    totals, _ = twins.agree(work)
    assert totals["order_id"] == list(range(1, 201))


def test_to_sql_creates_appends_and_replaces(twins):
    def work(url):
        with engine_at(url) as engine:
            first = pandas.DataFrame({"n": range(30)})
            first.to_sql("app_frame", engine)
            first.to_sql("app_frame", engine, if_exists="append", method="multi")
            appended = len(pandas.read_sql("app_frame", engine))
            pandas.DataFrame({"word": ["a", "b"]}).to_sql("app_frame", engine, if_exists="replace")
            return appended, pandas.read_sql("app_frame", engine).to_dict("list")

    assert twins.agree(work) == (60, {"index": [0, 1], "word": ["a", "b"]})


def test_replacing_more_rows_than_may_be_deleted_is_refused(twins):
    def fill(url):
        with engine_at(url) as engine:
            pandas.DataFrame({"n": range(150)}).to_sql("app_large", engine)

    twins.agree(fill)
    with engine_at(twins.url) as engine:
        with pytest.raises(installed.module("sqlalchemy").exc.OperationalError, match="over the threshold"):
            pandas.DataFrame({"n": [1]}).to_sql("app_large", engine, if_exists="replace")
        assert len(pandas.read_sql("app_large", engine)) == 150
