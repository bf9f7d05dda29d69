"""Headers, links and codes that let their holder in, and what only looks like them."""

import json

import pytest
from click.testing import CliRunner

from sqlgate.cli.main import main
from sqlgate.scanning import credentials


@pytest.mark.parametrize(
    "value",
    [
        "Basic YWRtaW46aHVudGVyMg==",
        "curl -H 'Authorization: Bearer opensesame'",
        '[{"name": "Authorization", "value": "Token abc"}]',
        "Bearer 9f8e7d6c5b4a",
        '{"notify": "https://hooks.slack.com/services/T000/B000/XXXXXXXXXXXXXXXXXXXXXXXX"}',
        r'{"u": "https:\/\/discord.com\/api\/webhooks\/123456\/kJ8s9Qw2LmZx7Rt4Vb6Nc3Yd"}',
        "https://api.telegram.org/bot123456:AAHk8s9Qw2LmZx7Rt4Vb6Nc3Yd/sendMessage",
        "https://files.example/a.pdf?sv=2022&sig=kJ8s9Qw2LmZx7Rt4Vb6Nc3Yd",
        "https://app.example/reset/kJ8s9Qw2LmZx7Rt4Vb6Nc3Yd",
    ],
)
def test_found(value):
    assert credentials.kinds_in(value.encode())


@pytest.mark.parametrize(
    "value",
    [
        "The Basic plan has basic features, and Basic Training",
        "Bearer instruments; the bearer certificates; Token economics",
        "https://docs.example/webhooks/getting-started-with-signatures",
        "https://cdn.example/images/9f8e7d6c5b4a39281706f5e4d3c2b1a0.png?code=DE&key=thumb",
    ],
)
def test_not_found(value):
    assert not credentials.kinds_in(value.encode())


def test_scan_tells_access_codes_from_other_codes(shop, tmp_path):
    shop.run("""
        CREATE TABLE t_hooks AS SELECT '{"Authorization": "x"}'::jsonb AS headers, '{"Accept": "*/*"}'::json AS plain;
        CREATE TABLE t_invitations (code int, pin text, country_code text);
        CREATE TABLE t_doors AS SELECT md5(g::text) AS code, 4821 AS pin, 'kJ8s9Qw2LmZx7Rt4Vb6Nc3Yd' AS share_key,
            md5(g::text) AS idempotency_key, '560001' AS pin_code, 13 AS gpio_pin FROM generate_series(1, 9) g;
        CREATE TABLE t_goods AS SELECT 'TSHIRT-BLK-XL-2024-A1B2' AS code, 'DE' AS country_code,
            'checkout.summary_heading_2' AS key, 'ERR_CONNECTION_REFUSED' AS error_code;
        CREATE TABLE t_plans (code text PRIMARY KEY); INSERT INTO t_plans VALUES (md5(''));
        CREATE TABLE t_seats (plan_code text REFERENCES t_plans); INSERT INTO t_seats TABLE t_plans""")
    config = tmp_path / "sqlgate.toml"
    config.write_text(f'upstream = "{shop.url}"')
    printed = CliRunner().invoke(main, ["scan", "--json", "--config", config], catch_exceptions=False).stdout
    found = {json.loads(line)["column"] for line in printed.splitlines()}
    assert {column for column in found if column.startswith("t_")} == {
        *("t_hooks.headers", "t_invitations.code", "t_invitations.pin"),
        *("t_doors.code", "t_doors.pin", "t_doors.share_key"),
    }
