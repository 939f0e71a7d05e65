-- Gives Compose's database to the plain role `gateway`, whose password is POSTGRES_PASSWORD.
--
-- The Postgres image runs this once on a new volume. Run it by hand to upgrade an older volume or to change the
-- password; docs/reference/operations/deployment.md has the command.
\set ON_ERROR_STOP on

-- Skills can reach this server. With no password, the superuser can log in only from inside its container.
-- This comes first, so that it holds even if the rest fails.
ALTER ROLE CURRENT_USER PASSWORD NULL;

\getenv password POSTGRES_PASSWORD
SELECT :'password' IN ('', 'skillgate') AS is_guessable \gset
\if :is_guessable
    DO $$ BEGIN RAISE 'POSTGRES_PASSWORD must be a secret. Make one with: openssl rand -hex 24'; END $$;
\endif

BEGIN;
SELECT 'CREATE ROLE gateway LOGIN' WHERE NOT EXISTS (SELECT FROM pg_roles WHERE rolname = 'gateway') \gexec
ALTER ROLE gateway PASSWORD :'password';
ALTER DATABASE :"DBNAME" OWNER TO gateway;

-- On an older volume the superuser owns the tables and views. REASSIGN OWNED refuses the role that initdb made.
SELECT format('ALTER TABLE %s OWNER TO gateway', oid::regclass)
FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'v') \gexec
COMMIT;
