import psycopg
import pytest
from support import installed
from support.database import Shop
from support.twins import FORBIDDEN_READ

from sqlgate.demo.postgres import embedded_bin_dir

pgvector = installed.module("pgvector")
register_vector = installed.module("pgvector.psycopg").register_vector


@pytest.fixture(scope="module", autouse=True)
def _needs_the_extension(postgres, pg_bin):
    if pg_bin == embedded_bin_dir():
        pytest.skip("the embedded server's pgvector uses instructions that some processors lack")
    if not Shop(postgres, "postgres").rows("SELECT FROM pg_available_extensions WHERE name = 'vector'"):
        pytest.skip("this server has no pgvector")


@pytest.mark.parametrize("binary", [False, True])
def test_an_index_and_nearest_neighbours(twins, binary):
    for shop in (twins.guarded, twins.plain):
        shop.run("CREATE EXTENSION IF NOT EXISTS vector", admin=True)
    nearest = "SELECT id, embedding <=> %(to)s FROM app_notes ORDER BY embedding <-> %(to)s LIMIT 3"

    def work(url):
        with psycopg.connect(url) as connection:
            register_vector(connection)
            connection.execute("DROP TABLE IF EXISTS app_notes")
            connection.execute("CREATE TABLE app_notes (id int PRIMARY KEY, embedding vector(3))")
            rows = [(n, pgvector.Vector([n, 1, 0])) for n in range(50)]
            connection.cursor().executemany("INSERT INTO app_notes VALUES (%s, %s)", rows)
            connection.execute("CREATE INDEX ON app_notes USING hnsw (embedding vector_l2_ops)")
            connection.commit()
            if url == twins.url:
                with pytest.raises(psycopg.errors.InsufficientPrivilege), connection.transaction():
                    connection.execute(FORBIDDEN_READ)
            connection.execute("SET hnsw.ef_search = 100; SET enable_seqscan = off")
            return connection.execute(nearest, {"to": pgvector.Vector([20.2, 1, 0])}, binary=binary).fetchall()

    assert [found for found, _ in twins.agree(work)] == [20, 21, 19]
