-- The length of the call's lease, which the replica that ends it has to wait for.
ALTER TABLE invocations ADD COLUMN lease_ms bigint;

-- The transaction that last wrote the record, by which the log is followed.
ALTER TABLE invocations ADD COLUMN write_number bigint;
CREATE INDEX invocations_write_number ON invocations (write_number) WHERE write_number IS NOT NULL;

-- The steps of the database's wall clock. After each, it showed `wall_ms` while the log's time was `log_ms`.
-- The calls from before a step have ids below `first_id`.
CREATE TABLE clock_steps (
    number   bigint PRIMARY KEY,
    wall_ms  bigint NOT NULL,
    log_ms   bigint NOT NULL,
    size_ms  bigint NOT NULL,
    first_id text COLLATE "C" NOT NULL
);

-- A running gateway writes only while the database keeps its id, so it stops when its records or keys are truncated.
CREATE FUNCTION forget_database_id() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('DELETE FROM %I.shared_values WHERE name = ''database_id''', TG_TABLE_SCHEMA);
    RETURN NULL;
END
$$;
CREATE TRIGGER truncated AFTER TRUNCATE ON invocations EXECUTE FUNCTION forget_database_id();
CREATE TRIGGER truncated AFTER TRUNCATE ON idempotency_keys EXECUTE FUNCTION forget_database_id();
