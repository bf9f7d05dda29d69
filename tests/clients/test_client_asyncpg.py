import asyncio
import io

import asyncpg
import pytest
from support.twins import DENIED, FORBIDDEN_READ, MASS_DELETE, ROLLED_BACK, TICKETS


def pooled(work):
    async def with_pool(url):
        async with asyncpg.create_pool(url, min_size=1, max_size=3) as pool:
            return await work(pool)

    return lambda url: asyncio.run(with_pool(url))


def test_a_pool_resets_and_reuses_its_connections(twins):
    async def work(pool):
        query = "SELECT count(*) FROM tickets WHERE id <= $1"
        return await asyncio.gather(*(pool.fetchval(query, n) for n in range(20)))

    assert twins.agree(pooled(work)) == list(range(20))


def test_enums_arrays_and_row_types_are_introspected(twins):
    async def work(pool):
        query = "SELECT array_agg(status ORDER BY id) FROM orders WHERE id <= 4 AND status = ANY($1)"
        order = await pool.fetchval("SELECT o FROM orders o WHERE id = 1")
        return await pool.fetchval(query, ["paid", "shipped"]), order["status"]

    assert twins.agree(pooled(work)) == (["paid", "shipped"], "new")


def test_two_cursors_in_turn(twins):
    async def work(pool):
        async with pool.acquire() as connection, connection.transaction(isolation="repeatable_read"):
            up = await connection.cursor("SELECT id FROM tickets ORDER BY id")
            down = await connection.cursor("SELECT id FROM tickets ORDER BY id DESC")
            await up.forward(10)
            return [row["id"] for cursor in (up, down, up) for row in await cursor.fetch(2)]

    assert twins.agree(pooled(work)) == [11, 12, TICKETS, TICKETS - 1, 13, 14]


def test_copy_and_executemany(twins):
    async def work(pool):
        copied = io.BytesIO()
        await pool.copy_records_to_table("scratch", records=[(1, "binary")])
        await pool.executemany("INSERT INTO scratch VALUES ($1, $2)", [(2, "many"), (3, None)])
        await pool.copy_from_query("SELECT * FROM scratch WHERE id < $1", 9, output=copied, format="csv")
        return copied.getvalue()

    assert twins.agree(pooled(work)) == b"1,binary\n2,many\n3,\n"


def test_refusals_and_a_timeout(twins):
    async def work(pool):
        async with pool.acquire() as connection:
            for statement, sqlstate in ((FORBIDDEN_READ, DENIED), (MASS_DELETE, ROLLED_BACK)):
                with pytest.raises(asyncpg.PostgresError) as refused:
                    await connection.fetch(statement)
                assert refused.value.sqlstate == sqlstate
            with pytest.raises(TimeoutError):
                await connection.fetch("SELECT pg_sleep(25)", timeout=0.3)
            return await connection.fetchval("SELECT count(*) FROM tickets")

    assert pooled(work)(twins.url) == TICKETS
