-- What has happened beside calls, for the event feed. An id is a version 7 UUID.
CREATE TABLE events (
    id           text COLLATE "C" NOT NULL PRIMARY KEY,
    -- The same numbering as that of records, by which the feed is followed.
    write_number bigint NOT NULL,
    at_ms        bigint NOT NULL,
    type         text NOT NULL,
    -- Who did it. It is null for what the gateway did by itself.
    done_by      text,
    -- It is null for an event that concerns every project.
    project      text,
    skill        text,
    -- A JSON object.
    details      text NOT NULL
);
CREATE INDEX events_write_number ON events (write_number);
