import pytest
from support import installed
from support.twins import FORBIDDEN_READ, MASS_DELETE, TICKETS, engine_at

sa = installed.module("sqlalchemy")
orm = installed.module("sqlalchemy.orm")


class Base(orm.DeclarativeBase):
    pass


class Author(Base):
    __tablename__ = "app_authors"
    id = sa.Column(sa.Integer, primary_key=True)
    name = sa.Column(sa.String(40), unique=True, comment="As printed on the cover")
    books = orm.relationship("Book", cascade="all, delete-orphan")


class Book(Base):
    __tablename__ = "app_books"
    id = sa.Column(sa.Integer, sa.Identity(), primary_key=True)
    author_id = sa.Column(sa.ForeignKey(Author.id), index=True)
    details = sa.Column(sa.JSON)


@pytest.fixture(params=["psycopg", "psycopg2"])
def driver(request):
    return installed.module(request.param).__name__


def test_reflection(twins, driver):
    def work(url):
        with engine_at(url, driver) as engine:
            metadata = sa.MetaData()
            metadata.reflect(engine, only=["order_items", "order_totals"], views=True)
            return {
                name: (
                    [(column.name, repr(column.type), column.nullable) for column in table.columns],
                    sorted(index.name for index in table.indexes),
                    sorted(key.target_fullname for key in table.foreign_keys),
                )
                for name, table in metadata.tables.items()
            }

    tables = twins.agree(work)
    assert tables["orders"][1:] == (["orders_customer_id_idx"], ["customers.id"])


def test_create_all_the_orm_and_drop_all(twins, driver):
    def work(url):
        with engine_at(url, driver) as engine:
            Base.metadata.create_all(engine)
            with orm.Session(engine) as session:
                session.add_all(Author(name=name, books=[Book(details={"by": name})]) for name in "abc")
                session.commit()
                with pytest.raises(sa.exc.IntegrityError), session.begin_nested():
                    session.add(Author(name="a"))
                session.get(Author, 1, with_for_update=True).name = "z"
                session.delete(session.get(Author, 2))
                session.commit()
                query = sa.select(Author.name, Book.details).join(Book).order_by(Author.id)
                found = session.execute(query.execution_options(yield_per=1)).all()
            Base.metadata.drop_all(engine)
            return found

    assert twins.agree(work) == [("z", {"by": "a"}), ("c", {"by": "c"})]


def test_refusals(twins, driver):
    with engine_at(twins.url, driver) as engine, engine.connect() as connection:
        with pytest.raises(sa.exc.ProgrammingError, match="permission denied"), connection.begin():
            connection.execute(sa.text(FORBIDDEN_READ))
        with pytest.raises(sa.exc.OperationalError, match=str(TICKETS)), connection.begin():
            connection.execute(sa.text(MASS_DELETE))
        assert connection.scalar(sa.text("SELECT count(*) FROM tickets")) == TICKETS
