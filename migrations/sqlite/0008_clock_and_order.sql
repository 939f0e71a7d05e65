-- The length of the call's lease, which the replica that ends it has to wait for.
ALTER TABLE invocations ADD COLUMN lease_ms integer;

-- Grows with each statement that writes records. The log is followed by it.
ALTER TABLE invocations ADD COLUMN write_number integer;
CREATE INDEX invocations_write_number ON invocations (write_number) WHERE write_number IS NOT NULL;

-- The steps of the database's wall clock. After each, it showed `wall_ms` while the log's time was `log_ms`.
-- The calls from before a step have ids below `first_id`.
CREATE TABLE clock_steps (
    number   integer PRIMARY KEY,
    wall_ms  integer NOT NULL,
    log_ms   integer NOT NULL,
    size_ms  integer NOT NULL,
    first_id text NOT NULL
);
