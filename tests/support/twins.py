"""Two identical databases, one behind a gate, so that a client's work on both can be compared."""

import contextlib
import subprocess
from dataclasses import dataclass

from psycopg import sql

from support import installed
from support.database import Shop

DENIED = "42501"
ROLLED_BACK = "54000"
FORBIDDEN_READ = "SELECT token FROM secrets"
MASS_DELETE = "DELETE FROM tickets"
TICKETS = 300


@dataclass(frozen=True)
class Twins:
    guarded: Shop
    plain: Shop
    urls: dict[str, str]

    @property
    def url(self):
        """Through the gate, as the agent that most tests use."""
        return self.urls["app"]

    def agree(self, work, agent="app"):
        """`work(url)` must return and store the same through the gate as directly. Gives what it returned."""
        direct = work(self.plain.url)
        through = work(self.urls[agent])
        assert through == direct
        assert _contents(self.guarded) == _contents(self.plain)
        return through


def _contents(shop):
    """Every table's rows, but for the columns that hold the time of the run."""
    tables = """
        SELECT relname FROM pg_class
        WHERE relnamespace = 'public'::regnamespace AND relkind = 'r'
    """
    digest = sql.SQL("""
        SELECT count(*), sum(hashtext((to_jsonb(t) - '{{applied,date_joined,mtime}}'::text[])::text))
        FROM {} t
    """)
    with shop.connect() as connection:
        return {
            name: connection.execute(digest.format(sql.Identifier(name))).fetchone()
            for (name,) in connection.execute(tables).fetchall()
        }


def run(*command, status=0, input=None):
    done = subprocess.run(command, input=input, capture_output=True, text=True, timeout=90)
    assert done.returncode == status, done.stderr
    return done


@contextlib.contextmanager
def engine_at(url, driver="psycopg"):
    """For SQLAlchemy and what is built on it."""
    address = url.replace("postgresql:", f"postgresql+{driver}:", 1)
    engine = installed.module("sqlalchemy").create_engine(address, pool_pre_ping=True)
    try:
        yield engine
    finally:
        engine.dispose()
