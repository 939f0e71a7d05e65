-- The API key or token of a session, encrypted under a secret that only the session's cookie holds.
ALTER TABLE console_sessions ADD COLUMN sealed_key text NOT NULL DEFAULT '';
