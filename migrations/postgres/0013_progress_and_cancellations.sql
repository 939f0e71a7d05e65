-- What the skill last said of its progress, as JSON.
ALTER TABLE invocations ADD COLUMN progress text;

-- Requests to cancel a call that another replica has. They are kept for less than a minute.
CREATE TABLE cancel_requests (
    -- The id of a record, or the HMAC that stands for an MCP request.
    target      text PRIMARY KEY,
    asked_at_ms bigint NOT NULL,
    -- The answer of the replica that has the call. It is false for a write that had started, and null until it answers.
    is_granted  boolean
);
CREATE INDEX cancel_requests_asked_at ON cancel_requests (asked_at_ms);
