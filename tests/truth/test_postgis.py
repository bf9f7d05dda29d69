"""The real PostGIS, where the server has it, under the policy that `init` writes."""

import shutil
import subprocess

import pytest
from support.storage import need_extension, starter_policy

OBJECTS = """
CREATE TABLE places (id serial PRIMARY KEY, geom geometry(Point, 25832), exact geography(Point));
INSERT INTO places (geom) VALUES ('SRID=25832;POINT(500000 6000000)');
CREATE TABLE secret_sites (LIKE places);
CREATE VIEW placed AS SELECT id, ST_AsText(ST_Transform(geom, 4326)) AS spot, auth_name FROM places
    JOIN spatial_ref_sys ON srid = ST_SRID(geom)
"""


@pytest.fixture(scope="module")
def gate(postgres, module_shop, start_module_gate, tmp_path_factory):
    need_extension(postgres, "postgis")
    module_shop.run("CREATE EXTENSION postgis", admin=True)
    module_shop.run(OBJECTS)
    header = "[agents.assistant.columns]\n"
    policy = starter_policy(module_shop, tmp_path_factory)
    return start_module_gate(policy.replace(header, header + 'places.select = ["id", "geom"]\n'))


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT srtext FROM spatial_ref_sys WHERE srid = Find_SRID('public', 'places', 'geom')",
        "SELECT * FROM geometry_columns WHERE f_table_name = 'places'",
        "TABLE placed",
    ],
)
def test_the_metadata_can_be_read(gate, module_shop, sql):
    assert gate.connect("assistant").execute(sql).fetchall() == module_shop.rows(sql) != []


def test_it_leaves_out_hidden_tables_and_columns(gate, module_shop):
    sql = "SELECT f_table_name FROM geometry_columns UNION ALL SELECT f_table_name FROM geography_columns"
    assert len(module_shop.rows(sql)) == 4
    assert gate.connect("assistant").execute(sql).fetchall() == [("places",)]


@pytest.mark.skipif(not shutil.which("ogrinfo"), reason="GDAL is not installed")
def test_ogrinfo_shows_the_coordinate_system(gate):
    shown = subprocess.run(["ogrinfo", "-ro", "-so", gate.url("assistant"), "places"], capture_output=True, text=True)
    assert "ETRS89 / UTM zone 32N" in shown.stdout, shown.stderr
