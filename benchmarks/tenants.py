"""What a credential for each tenant costs: the time to mint one, and the gate's memory as they come and go."""

import statistics
import time
from typing import Final

import click
import psutil
import psycopg

import sqlgate
from benchmarks.rig import p99
from sqlgate.demo.gate import isolate_process, local_gate
from sqlgate.demo.postgres import throwaway_postgres

_POLICY: Final = """[agents.support]
claims = ["tenant"]
tables = { docs = ["select"] }
row_filters = { docs = "tenant = :tenant" }
budgets = { per = "tenant" }
"""


@click.command()
@click.option("--tenants", default=10_000, show_default=True)
def main(tenants: int) -> None:
    """Each tenant gets a credential, logs in, reads its row and leaves."""
    isolate_process()
    with throwaway_postgres(None) as server, local_gate(server.url(), _POLICY) as gate:
        with psycopg.connect(server.url()) as owner:
            owner.execute("CREATE TABLE docs (tenant int PRIMARY KEY)")
            owner.execute("INSERT INTO docs SELECT generate_series(1, %s::int)", [tenants])
        with gate.serving() as process:
            minting = []
            for tenant in range(1, tenants + 1):
                started = time.perf_counter()
                url = sqlgate.mint_url("support", {"tenant": tenant}, ttl="1h", config=gate.config)
                minting.append((time.perf_counter() - started) * 1000)
                with psycopg.connect(url, autocommit=True) as agent:
                    if agent.execute("SELECT tenant FROM docs").fetchall() != [(tenant,)]:
                        raise click.ClickException(f"tenant {tenant} got other rows than its own")
                if tenant % max(tenants // 10, 1) == 0:
                    resident = psutil.Process(process.pid).memory_info().rss / 2**20
                    click.echo(f"after {tenant:,} tenants, the gate has {resident:.1f} MB")
    median, slow = statistics.median(minting), p99(minting) or max(minting)
    click.echo(f"mint_url: median {median:.2f} ms, p99 {slow:.2f} ms, and {minting[0]:.0f} ms for the first call")


if __name__ == "__main__":
    main()
