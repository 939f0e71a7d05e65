-- One row per routed request. An id is a version 7 UUID, so it sorts among those of invocations.
CREATE TABLE questions (
    id              text COLLATE "C" PRIMARY KEY,
    caller          text NOT NULL,
    project         text NOT NULL,
    conversation_id text,
    query           text NOT NULL,
    mode            text NOT NULL,
    -- JSON: the skills' names, best first. `[]` is the decision `unknown`.
    candidates      text NOT NULL
);
CREATE INDEX questions_conversation ON questions (conversation_id, id) WHERE conversation_id IS NOT NULL;
CREATE INDEX questions_unknown ON questions (id) WHERE candidates = '[]';

CREATE TABLE feedback (
    invocation_id  text COLLATE "C" NOT NULL REFERENCES invocations ON DELETE CASCADE,
    given_by       text NOT NULL,
    given_at_ms    bigint NOT NULL,
    rating         text NOT NULL,
    expected_skill text,
    note           text,
    PRIMARY KEY (invocation_id, given_by)
);

-- For people's own queries. Its columns keep their names and meanings, whatever becomes of the table.
CREATE VIEW audit_log AS
SELECT id, started_at, duration_ms, skill, version, revision, caller, project, on_behalf_of, conversation_id, parent_id,
       request_id, replica, idempotency_key, reason, arguments, repairs,
       coalesce(normalized, arguments) AS normalized, status, executed, cached, in_doubt, replay_of,
       attempts, result, result_is_digest, error, logs, approval, approval ->> 'decided_by' AS approval_decided_by,
       resolution
FROM invocations;
