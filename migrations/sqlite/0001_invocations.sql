-- One row per call. An id is a version 7 UUID, so ids sort by `started_at`.
CREATE TABLE invocations (
    id               text NOT NULL PRIMARY KEY,
    started_at       text NOT NULL,
    skill            text,
    version          text,
    revision         text,
    caller           text NOT NULL,
    project          text NOT NULL,
    on_behalf_of     text,
    conversation_id  text,
    parent_id        text,
    request_id       text,
    replica          text NOT NULL,
    idempotency_key  text,
    reason           text,
    status           text NOT NULL,
    executed         boolean NOT NULL,
    cached           boolean NOT NULL,
    in_doubt         boolean NOT NULL,
    replay_of        text,
    attempts         integer NOT NULL,
    duration_ms      real,
    arguments        text,
    repairs          text,
    normalized       text,
    result           text,
    result_is_digest boolean NOT NULL,
    extra            text,
    error            text,
    approval         text,
    resolution       text,
    logs             text,
    key_id           text,
    business_key_id  text,
    -- Set for a call that was claimed. The lease counts while the call is running.
    possible_write   boolean,
    lease_ends_ms    integer
);
CREATE INDEX invocations_skill ON invocations (skill, id);
CREATE INDEX invocations_caller ON invocations (caller, id);
CREATE INDEX invocations_project ON invocations (project, id) WHERE project <> 'default';
CREATE INDEX invocations_conversation ON invocations (conversation_id, id) WHERE conversation_id IS NOT NULL;
CREATE INDEX invocations_parent ON invocations (parent_id, id) WHERE parent_id IS NOT NULL;
CREATE INDEX invocations_key ON invocations (idempotency_key, id) WHERE idempotency_key IS NOT NULL;
CREATE INDEX invocations_status ON invocations (status, id) WHERE status <> 'success';
CREATE INDEX invocations_in_doubt ON invocations (id) WHERE in_doubt;

-- A script's files, and under the empty name a result that is too large for its record.
CREATE TABLE attachments (
    invocation_id text NOT NULL REFERENCES invocations ON DELETE CASCADE,
    name          text NOT NULL,
    content       blob NOT NULL,
    PRIMARY KEY (invocation_id, name)
);

-- `id` and `fingerprint` are HMACs. A turn's own key has no invocation. A key has no expiry while its call
-- is running or in doubt, and the keys with one `turn_id` expire with the last of them.
CREATE TABLE idempotency_keys (
    id            text PRIMARY KEY,
    fingerprint   text NOT NULL,
    invocation_id text,
    turn_id       text,
    expires_at_ms integer
);
CREATE INDEX idempotency_keys_expiry ON idempotency_keys (expires_at_ms) WHERE expires_at_ms IS NOT NULL;
CREATE INDEX idempotency_keys_turn ON idempotency_keys (turn_id) WHERE turn_id IS NOT NULL;

-- A skill that runs one call at a time, and is doing so. `wanted` says that another replica is waiting for it.
CREATE TABLE locks (
    skill         text PRIMARY KEY,
    invocation_id text NOT NULL,
    wanted        boolean NOT NULL DEFAULT FALSE
);

CREATE TABLE shared_values (
    name  text PRIMARY KEY,
    value text NOT NULL
);
