-- Feedback adds up, so each piece gets an id. That is a version 7 UUID, which sorts by `given_at_ms`.
ALTER TABLE feedback RENAME TO latest_feedback;

CREATE TABLE feedback (
    id             text NOT NULL PRIMARY KEY,
    invocation_id  text NOT NULL REFERENCES invocations ON DELETE CASCADE,
    given_by       text NOT NULL,
    given_at_ms    bigint NOT NULL,
    rating         text NOT NULL,
    expected_skill text,
    note           text
);
CREATE INDEX feedback_invocation ON feedback (invocation_id, id);

INSERT INTO feedback (id, invocation_id, given_by, given_at_ms, rating, expected_skill, note)
SELECT printf('%08x-%04x-7000-8000-%012x', given_at_ms / 65536, given_at_ms % 65536, rowid),
       invocation_id, given_by, given_at_ms, rating, expected_skill, note
FROM latest_feedback WHERE invocation_id IN (SELECT id FROM invocations);

DROP TABLE latest_feedback;
