import pytest

from sqlgate.sql import grammar
from sqlgate.sql.assignments import assignments


@pytest.mark.parametrize(
    ("sql", "computed", "generated"),
    [
        ("INSERT INTO t VALUES (1, DEFAULT, $1::int, 'a'::date)", set(), set()),
        ("INSERT INTO t DEFAULT VALUES", set(), set()),
        ("INSERT INTO t VALUES (1, 2), (nextval('s'), now())", {1}, {0}),
        ("INSERT INTO t (a, b) SELECT x, md5(public.uuid_generate_v4()::text) FROM u", {"a"}, {"b"}),
        ("INSERT INTO t (a, b, c) SELECT 1, u.* FROM u", {"b", "c"}, set()),
        ("INSERT INTO t TABLE u", {None}, set()),
        ("INSERT INTO t (a, b) SELECT 1, x FROM u UNION ALL SELECT y, 2 FROM v", {"a", "b"}, set()),
        ("INSERT INTO t (a) VALUES (1) ON CONFLICT (a) DO UPDATE SET b = t.b + 1", {"b"}, set()),
        ("WITH w AS (UPDATE t SET a = DEFAULT, (b, c) = (SELECT 1, 2) RETURNING a) TABLE w", {"b", "c"}, set()),
        (
            "MERGE INTO t USING u ON true WHEN MATCHED THEN UPDATE SET a = u.a"
            " WHEN NOT MATCHED THEN INSERT VALUES (gen_random_uuid(), 1)",
            {"a"},
            {0},
        ),
    ],
)
def test_which_columns_are_computed_and_which_get_a_new_id(sql, computed, generated):
    found = assignments(grammar.parse(sql.encode()))
    assert found == {("t", column, False) for column in computed} | {("t", column, True) for column in generated}
