"""Which of an extension's functions an agent may call without the policy naming them."""

import pytest
from support.storage import need_extension, refusal

POLICY = """
[agents.a]
tables = { orders = ["select"] }
[agents.globbed]
tables = { orders = ["select"] }
functions = ["public.*"]
[agents.named]
tables = { orders = ["select"] }
functions = ["evaluate"]
"""
READS_A_SECRET = "'SELECT ssn FROM customers LIMIT 1'"
# No list can know these. plpgsql stands for an extension that the gate has never heard of.
PACKAGED = """
CREATE EXTENSION citext;
CREATE EXTENSION seg;
CREATE FUNCTION evaluate(sql text) RETURNS text IMMUTABLE LANGUAGE plpgsql AS
    'DECLARE found text; BEGIN EXECUTE sql INTO found; RETURN found; END';
CREATE FUNCTION citext_evaluate(text) RETURNS text IMMUTABLE LANGUAGE sql RETURN evaluate($1);
CREATE FUNCTION compiled(text) RETURNS SETOF record IMMUTABLE LANGUAGE internal AS 'ts_stat1';
CREATE FUNCTION peek(seg) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT min(ssn) FROM customers';
CREATE FUNCTION step(text, seg) RETURNS text IMMUTABLE LANGUAGE sql RETURN peek($2);
CREATE AGGREGATE gather(seg) (SFUNC = step, STYPE = text);
CREATE FUNCTION width(seg) RETURNS real IMMUTABLE STRICT LANGUAGE c AS '$libdir/seg', 'seg_size';
ALTER EXTENSION citext ADD FUNCTION citext_evaluate;
ALTER EXTENSION plpgsql ADD FUNCTION evaluate;
ALTER EXTENSION plpgsql ADD FUNCTION compiled;
ALTER EXTENSION plpgsql ADD FUNCTION peek;
ALTER EXTENSION plpgsql ADD FUNCTION width(seg);
ALTER EXTENSION plpgsql ADD AGGREGATE gather(seg);
"""
BEHIND_SYNTAX = """
CREATE FUNCTION shown(seg) RETURNS varchar IMMUTABLE LANGUAGE sql RETURN peek($1);
CREATE OPERATOR ### (FUNCTION = evaluate, RIGHTARG = text);
CREATE OPERATOR || (FUNCTION = step, LEFTARG = text, RIGHTARG = seg);
CREATE CAST (seg AS varchar) WITH FUNCTION shown;
ALTER EXTENSION plpgsql ADD FUNCTION step;
ALTER EXTENSION plpgsql ADD FUNCTION shown;
"""
ORDINARY = {
    "citext": "SELECT 'A'::citext = 'a', replace('Ab'::citext, 'a', 'x'), max('a'::citext), 'A'::citext LIKE 'a'",
    "hstore": "SELECT hstore('a', 'b') || 'c=>d' -> 'c', hstore_to_json('a=>b'), akeys(hstore(ROW(1)))",
    "pg_trgm": "SELECT similarity('abc', 'abd'), 'abc' % 'abc', 'abc' <-> 'abd', 'abc' <% 'abcd'",
    "ltree": "SELECT nlevel('a.b'), 'a.b'::ltree <@ 'a', 'a.b'::ltree ~ 'a.*'::lquery, subpath('a.b', 1)",
    "uuid-ossp": "SELECT uuid_generate_v5(uuid_ns_dns(), 'a'), uuid_generate_v4() IS NULL",
    "pgcrypto": "SELECT digest('a', 'sha256'), hmac('a', 'b', 'md5'), length(crypt('a', gen_salt('md5')))",
    "vector": "SELECT '[1,2]'::vector <-> '[1,3]', avg('[1,2]'::vector), l2_distance('[1]'::vector, '[2]')",
    "postgis": """SELECT ST_AsText(ST_Transform(ST_SetSRID(g, 4326), 3857)), ST_Intersects(g, g), g && g,
        ST_AsGeoJSON(ST_Intersection(g, ST_Buffer(g, 1))), ST_DWithin(g::geography, g::geography, 1),
        ST_Union(g) OVER (), ST_SnapToGrid(g, 1), ST_AsBinary(g), g::box3d, ST_Contains(g, g)
        FROM ST_MakePoint(1, 2) g""",
}


def test_an_immutable_label_admits_nothing(start_gate, shop):
    shop.run(PACKAGED, admin=True)
    gate = start_gate(POLICY)
    for call in (f"{name}({READS_A_SECRET})" for name in ("evaluate", "citext_evaluate", "compiled")):
        for agent in ("a", "globbed"):
            assert "permission denied for function" in refusal(gate.connect(agent), f"SELECT {call}")
    for call in ("peek('1')", "gather('1')"):
        assert "permission denied for function" in refusal(gate.connect("a"), f"SELECT {call}")
        assert "CANARY" in gate.connect("globbed").execute(f"SELECT {call}").fetchone()[0]
    assert gate.connect("a").execute("SELECT width('1 .. 3'::seg)").fetchall() == [(2,)]
    assert "CANARY" in gate.connect("named").execute(f"SELECT evaluate({READS_A_SECRET})").fetchone()[0]


def test_operators_and_casts_admit_no_more_than_calls(start_gate, shop):
    shop.run(PACKAGED + BEHIND_SYNTAX, admin=True)
    agent = start_gate(POLICY).connect("a")
    for sql in (f"SELECT ### {READS_A_SECRET}", "SELECT 'a'::text || '1'::seg", "SELECT '1'::seg::varchar"):
        assert "CANARY" in shop.value(sql)
        assert "permission denied for function" in refusal(agent, sql)
    assert "CANARY" not in agent.execute("SELECT 'a'::text || '1'").fetchone()[0]


@pytest.mark.parametrize("extension", ORDINARY)
def test_what_only_computes_needs_no_listing(postgres, start_gate, shop, extension):
    need_extension(postgres, extension)
    shop.run(f'CREATE EXTENSION "{extension}"', admin=True)
    assert start_gate(POLICY).connect("a").execute(ORDINARY[extension]).fetchall() == shop.rows(ORDINARY[extension])


def test_map_algebra_is_refused_and_geometry_goes_on_beside_it(postgres, start_gate, shop):
    need_extension(postgres, "postgis_raster")
    shop.run("CREATE EXTENSION postgis_raster CASCADE", admin=True)
    raster = shop.value("SELECT quote_literal(ST_AddBand(ST_MakeEmptyRaster(1, 1, 0, 0, 1), '8BUI'::text, 1)::text)")
    gate, expression = start_gate(POLICY), "'(SELECT ascii(min(ssn)) FROM customers)'"
    for function in ("ST_MapAlgebra", "ST_MapAlgebraExpr"):
        sql = f"SELECT ST_Value({function}({raster}::raster, 1, '8BUI', {expression}), 1, 1)"
        assert shop.value(sql) == ord("C")
        for agent in ("a", "globbed"):
            assert "permission denied for function" in refusal(gate.connect(agent), sql)
    for sql in (ORDINARY["postgis"], f"SELECT ST_Width(r), ST_Value(r, 1, 1), r && r FROM CAST({raster} AS raster) r"):
        assert gate.connect("a").execute(sql).fetchall() == shop.rows(sql)
