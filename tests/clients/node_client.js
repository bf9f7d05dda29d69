// Usage: node node_client.js work|refusals URL
const { Pool } = require("pg");
const Cursor = require("pg-cursor");

async function work(client) {
  await client.query("BEGIN");
  const added = await client.query(
    "INSERT INTO customers (name, email, tags, prefs) VALUES ($1, $2, $3, $4) RETURNING id, tags, prefs",
    ["Zoë", "zoe@shop.example", ["a", "b"], { lang: "nl" }],
  );
  await client.query("COMMIT");

  const statuses = [];
  for (const id of [1, 2]) {
    const named = { name: "status", text: "SELECT status FROM orders WHERE id = $1", values: [id] };
    statuses.push((await client.query(named)).rows[0].status);
  }

  const batch = await client.query("INSERT INTO scratch VALUES (81), (82); DELETE FROM scratch WHERE id = 81");

  const cursor = client.query(new Cursor("SELECT id FROM tickets ORDER BY id"));
  const pages = [];
  for (let rows; (rows = await cursor.read(128)).length; ) pages.push(rows.length);
  await cursor.close();

  return { added: added.rows, statuses, counts: batch.map((result) => result.rowCount), pages };
}

async function refusals(client) {
  const seen = [];
  for (const text of ["SELECT token FROM secrets WHERE id > $1", "DELETE FROM tickets WHERE id > $1"]) {
    await client.query(text, [0]).catch((error) => seen.push(error.code));
  }
  return [...seen, (await client.query("SELECT count(*)::int FROM tickets")).rows[0].count];
}

async function main(part, connectionString) {
  const pool = new Pool({ connectionString });
  const client = await pool.connect();
  console.log(JSON.stringify(await { work, refusals }[part](client)));
  client.release();
  await pool.end();
}

main(...process.argv.slice(2));
