-- Feedback adds up, so each piece gets an id. That is a version 7 UUID, which sorts by `given_at_ms`.
ALTER TABLE feedback ADD COLUMN id text COLLATE "C";

UPDATE feedback
SET id = lpad(to_hex(given_at_ms / 65536), 8, '0') || '-' || lpad(to_hex(given_at_ms % 65536), 4, '0')
         || '-7000-8000-' || lpad(to_hex(numbered.number), 12, '0')
FROM (SELECT invocation_id, given_by, row_number() OVER () AS number FROM feedback) numbered
WHERE numbered.invocation_id = feedback.invocation_id AND numbered.given_by = feedback.given_by;

ALTER TABLE feedback DROP CONSTRAINT feedback_pkey, ADD PRIMARY KEY (id);
CREATE INDEX feedback_invocation ON feedback (invocation_id, id);
