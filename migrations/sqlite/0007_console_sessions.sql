-- A console cookie works only while its row is here. The cookie is encrypted, so an id alone opens nothing.
CREATE TABLE console_sessions (
    id            text PRIMARY KEY,
    expires_at_ms bigint NOT NULL
);

CREATE INDEX console_sessions_by_expiry ON console_sessions (expires_at_ms);
