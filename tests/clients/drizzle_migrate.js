// Usage: node drizzle_migrate.js URL FOLDER
const { drizzle } = require("drizzle-orm/node-postgres");
const { migrate } = require("drizzle-orm/node-postgres/migrator");

const [url, migrationsFolder] = process.argv.slice(2);
const db = drizzle(url);
migrate(db, { migrationsFolder })
  .catch((error) => {
    console.error((error.cause ?? error).message);
    process.exitCode = 1;
  })
  .finally(() => db.$client.end());
