"""Finding Postgres's programs, and making copies of the shop."""

import contextlib
import itertools
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psycopg
from pytest_postgresql.janitor import DatabaseJanitor

from sqlgate.demo.postgres import Postgres, embedded_bin_dir

SHOP_SQL = Path(__file__).parents[2] / "fixtures" / "shop.sql"
OWNER = "shop"
TEMPLATE = "shop_template"
# The owner needs its password, as in production. Roles that a test creates need none.
HBA = f"host all {OWNER} 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 trust\nlocal all all trust"
SETTINGS = {"fsync": "off", "full_page_writes": "off", "autovacuum": "off", "max_connections": "300"}

_serial = itertools.count(1)


def major_version(program):
    shown = subprocess.run([program, "--version"], capture_output=True, text=True, check=True).stdout
    return int(re.search(r"\d+", shown)[0])


def find_bin_dir():
    """$SQLGATE_TEST_PG_BIN, else the machine's newest Postgres from 15 on, else the embedded one."""
    if chosen := os.environ.get("SQLGATE_TEST_PG_BIN"):
        return Path(chosen)
    found = [*Path("/usr/lib/postgresql").glob("*/bin/postgres"), *Path("/usr").glob("pgsql-*/bin/postgres")]
    if on_path := shutil.which("postgres"):
        found.append(Path(on_path).resolve())
    version, program = max(((major_version(program), program) for program in found), default=(0, None))
    return program.parent if version >= 15 else embedded_bin_dir()


@dataclass(frozen=True)
class Shop:
    """One copy of the shop. Each method connects afresh, directly, as the owner or else the superuser."""

    server: Postgres
    name: str

    @property
    def url(self):
        return self.server.url(OWNER, self.name)

    @property
    def admin_url(self):
        return self.server.url(dbname=self.name)

    def connect(self, admin=False, **options):
        return psycopg.connect(self.admin_url if admin else self.url, **{"autocommit": True} | options)

    def run(self, sql, parameters=None, admin=False):
        with self.connect(admin) as connection:
            connection.execute(sql, parameters)

    def rows(self, sql, parameters=None, admin=False):
        with self.connect(admin) as connection:
            return connection.execute(sql, parameters).fetchall()

    def value(self, sql, parameters=None, admin=False):
        [(only,)] = self.rows(sql, parameters, admin)
        return only


def load_template(server):
    with psycopg.connect(server.url(), autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {OWNER} LOGIN PASSWORD '{server.password}'")
        admin.execute(f"CREATE DATABASE {TEMPLATE} OWNER {OWNER}")
    Shop(server, TEMPLATE).run(SHOP_SQL.read_text())


@contextlib.contextmanager
def copy_of_shop(server):
    shop = Shop(server, f"shop_{next(_serial)}")
    with DatabaseJanitor(
        user="postgres",
        password=server.password,
        host="127.0.0.1",
        port=server.port,
        dbname=shop.name,
        template_dbname=TEMPLATE,
    ) as janitor:
        with janitor.cursor() as cursor:
            cursor.execute(f"ALTER DATABASE {shop.name} OWNER TO {OWNER}")
        yield shop
