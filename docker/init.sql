-- The gate logs in as `app`, which is no superuser.
\getenv password APP_PASSWORD
CREATE ROLE app LOGIN PASSWORD :'password';
CREATE DATABASE app OWNER app;

\connect app
SET ROLE app;
CREATE TABLE notes (id integer PRIMARY KEY GENERATED ALWAYS AS IDENTITY, body text NOT NULL);
INSERT INTO notes (body) SELECT 'Note ' || n FROM generate_series(1, 500) AS n;
