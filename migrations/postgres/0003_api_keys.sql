-- A key is kept only as its SHA-256. Rows are never deleted.
CREATE TABLE api_keys (
    hash          text PRIMARY KEY,
    hint          text NOT NULL,   -- the key's first characters
    caller        text NOT NULL,
    current_for   text UNIQUE,     -- the caller, until this key is rotated or revoked
    project       text NOT NULL,
    roles         text NOT NULL,   -- a JSON list
    allow         text NOT NULL,   -- a JSON list of globs; empty allows every skill
    created_at_ms bigint NOT NULL,
    ends_at_ms    bigint,          -- the end of a rotated key's grace period
    revoked_at_ms bigint
);

-- One row, replaced with every change to the keys, which is all that replicas poll. A gateway is open until it exists.
CREATE TABLE api_keys_stamp (
    id    integer PRIMARY KEY CHECK (id = 1),
    stamp text NOT NULL
);
