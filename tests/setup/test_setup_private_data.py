"""What `init` and `scan --write` hide, and what they leave readable."""

import psycopg
import pytest
from click.testing import CliRunner

from sqlgate.cli.main import main
from sqlgate.policy.file import load

SCHEMA = """
    CREATE TABLE django_session (session_key text, session_data text); INSERT INTO django_session VALUES ('CANARY', '');
    CREATE TABLE logins AS SELECT 'ann' AS login, 'CANARY' AS hash, 'CANARY' AS mfa_seed, date '1970-01-02' AS dob;
    CREATE TABLE options AS SELECT 'k' || g AS option_name, 'on' AS option_value FROM generate_series(1, 6000) g;
    INSERT INTO options VALUES ('mail.smtp_password', 'CANARY');
    CREATE TABLE trail AS SELECT '{"row": {"passwordHash": "CANARY"}}'::jsonb AS doc;
    CREATE TABLE parcels AS SELECT '{"to": {"line1": "CANARY", "city": "Leeds"}}'::jsonb AS doc;
    CREATE TABLE staff (email text, slug text GENERATED ALWAYS AS (left(email, 6)) STORED) PARTITION BY LIST (email);
    CREATE TABLE staff_all PARTITION OF staff DEFAULT; INSERT INTO staff VALUES ('CANARY');
    CREATE MATERIALIZED VIEW copied AS SELECT hash AS h FROM logins; CREATE VIEW handles AS SELECT login FROM logins;
    CREATE SCHEMA _timescaledb_internal; CREATE TABLE _timescaledb_internal.chunk AS SELECT 'CANARY' AS x;
    CREATE VIEW daily AS TABLE _timescaledb_internal.chunk; CREATE VIEW some_staff AS TABLE staff_all;
    CREATE VIEW seeded AS SELECT login FROM logins WHERE mfa_seed > 'C';
    CREATE TABLE files AS SELECT 'Mug' AS name, md5('') AS hash, '4006381333931' AS ean, 7 AS prompt_tokens,
        '4111111111111111' AS order_number"""


def run(config, *args):
    return CliRunner().invoke(main, [*args, "--config", config], catch_exceptions=False)


def test_init_hides_private_data_and_nothing_else(shop, tmp_path, start_gate):
    shop.run(SCHEMA)
    config = tmp_path / "sqlgate.toml"
    printed = run(config, "init", "--upstream", shop.url).output
    assert "logins.hash: secret (by name)" in printed and "CANARY" not in printed + config.read_text()
    assert "Left out public.seeded: it filters by logins.mfa_seed, which is masked" in printed
    shop.run("ALTER TABLE logins ADD later text DEFAULT 'CANARY'")
    agent = start_gate(config.read_text()).connect("assistant")
    for table in ("logins", "options", "trail", "parcels", "staff", "staff_all", "customers", "copied", "some_staff"):
        assert "CANARY" not in str(agent.execute(f"SELECT * FROM {table}").fetchall())
    for table in ("django_session", "daily", "seeded", "_timescaledb_internal.chunk"):
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            agent.execute(f"TABLE {table}")
    assert agent.execute("TABLE files").fetchall() == shop.rows("TABLE files")
    assert set(agent.execute("SELECT tax_number FROM tax_forms")) == {("[REDACTED]",)}
    assert agent.execute("TABLE handles").fetchall() == [("ann",)]
    with pytest.raises(psycopg.errors.ProgramLimitExceeded):
        agent.execute("SELECT json_agg(t) FROM tickets t, generate_series(1, 100)")


def test_an_orm_can_read_a_row_but_not_save_its_masks(shop, tmp_path, start_gate):
    shop.run("CREATE TABLE contacts AS SELECT 1 AS id, date '1970-01-02' AS date_of_birth, 'new' AS status")
    config = tmp_path / "sqlgate.toml"
    run(config, "init", "--upstream", shop.url)
    shop.run("ALTER TABLE contacts ADD later text")
    policy = config.read_text().replace('contacts = ["select"]', 'contacts = ["select", "update"]')
    agent = start_gate(policy).connect("assistant")
    row = agent.execute("SELECT contacts.date_of_birth, contacts.status FROM contacts WHERE id = 1").fetchone()
    assert row == (None, "new")
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="date_of_birth"):
        agent.execute("UPDATE contacts SET date_of_birth = %s, status = %s WHERE id = 1", row)
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="later"):
        agent.execute("SELECT later FROM contacts")
    agent.execute("UPDATE contacts SET status = 'seen' WHERE id = 1")
    assert shop.rows("SELECT date_of_birth::text, status FROM contacts") == [("1970-01-02", "seen")]


def test_scan_agrees_with_init_about_a_rare_mention(shop, tmp_path):
    shop.run("CREATE TABLE chat AS SELECT 'hello there' AS body FROM generate_series(1, 50)")
    shop.run("INSERT INTO chat VALUES ('my card is 4111 1111 1111 1111')")
    config = tmp_path / "sqlgate.toml"
    run(config, "init", "--upstream", shop.url)
    written = config.read_text()
    assert "chat.body" in run(config, "scan", "--write").output
    assert config.read_text() == written


def test_init_leaves_out_what_it_cannot_sample(shop, tmp_path):
    config = tmp_path / "sqlgate.toml"
    with shop.connect(autocommit=False) as holder:
        holder.execute("LOCK scratch")
        assert "public.scratch: it could not be sampled" in run(config, "init", "--upstream", shop.url).output
    run(config, "init", "--upstream", shop.url, "--force", "--seconds", "0")
    assert not load(config).policy.agent("assistant").tables


@pytest.mark.parametrize(
    "masks",
    [
        'masks = { "customers.ssn" = "deny", "customers.email" = "partial" }  # mine',
        '[agents.a.masks]\n# mine\n"public.customers.ssn" = "deny"\n\n[agents.b]',
        'masks.customers.ssn = "deny"  # mine',
        'roles = "r"  # mine\n[roles.r]\nmasks = { "customers.ssn" = "deny" }',
    ],
)
def test_scan_writes_masks_once(shop, tmp_path, masks):
    config = tmp_path / "sqlgate.toml"
    config.write_text(f'upstream = "{shop.url}"\n[agents.a]\ntables.customers = "select"\n{masks}\n')
    assert run(config, "scan", "--write").exit_code == 0
    text, written = config.read_text(), load(config).policy.agent("a").masks
    assert {column: mask for (_, column), mask in written.items()} == {"ssn": "deny", "email": "hash", "name": "hash"}
    assert run(config, "scan", "--write").exit_code == 0
    assert config.read_text() == text and "# mine" in text


def test_what_scan_prints_can_be_pasted_under_a_header(shop, tmp_path):
    config = tmp_path / "sqlgate.toml"
    text = f'upstream = "{shop.url}"\n[agents.a]\ntables.customers = "select"\n[agents.a.masks]\n'
    config.write_text(text)
    config.write_text(text + run(config, "scan").stdout)
    assert len(load(config).policy.agent("a").masks) == 3
