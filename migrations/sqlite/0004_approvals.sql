CREATE TABLE approvals (
    id              text PRIMARY KEY,
    binding         text NOT NULL,   -- an HMAC of the caller, the revision and the normalized arguments
    open_binding    text UNIQUE,     -- the binding, until this approval is used or another replaces it after its expiry
    status          text NOT NULL CHECK (status IN ('pending', 'approved', 'denied', 'used')),
    caller          text NOT NULL,
    project         text NOT NULL,
    skill           text NOT NULL,
    version         text,
    revision        text NOT NULL,
    risk            text NOT NULL,
    arguments       text NOT NULL,   -- JSON, masked
    reason          text,
    conversation_id text,
    on_behalf_of    text,
    created_at_ms   bigint NOT NULL,
    expires_at_ms   bigint NOT NULL,
    decided_by      text,
    decided_at_ms   bigint,
    note            text,
    invocation_id   text             -- the call that used it
);

CREATE INDEX approvals_by_project ON approvals (project, id);
CREATE INDEX approvals_by_caller ON approvals (caller, id);
CREATE INDEX approvals_by_expiry ON approvals (expires_at_ms);
