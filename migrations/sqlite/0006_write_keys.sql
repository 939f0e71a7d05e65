-- `business_key_id` names any key that is derived from arguments, also that of a write whose client can send none.
ALTER TABLE invocations ADD COLUMN forwarded_key text;
ALTER TABLE invocations ADD COLUMN result_is_masked boolean NOT NULL DEFAULT FALSE;
UPDATE invocations SET result_is_masked = TRUE
WHERE business_key_id IS NOT NULL AND arguments LIKE '%"***"%' AND result LIKE '%***%';

-- On a turn's own key: an HMAC of the project and the end user.
ALTER TABLE idempotency_keys ADD COLUMN principal text;
-- On a derived key: how long a write that took effect holds it, and when its call ended.
ALTER TABLE idempotency_keys ADD COLUMN lifetime_ms integer;
ALTER TABLE idempotency_keys ADD COLUMN ended_at_ms integer;
-- While a deliberate repeat is unsettled: the write that it repeats, which gets the key back if the repeat has no effect.
ALTER TABLE idempotency_keys ADD COLUMN replaced_id text;
ALTER TABLE idempotency_keys ADD COLUMN replaced_ended_at_ms integer;

-- A derived key that expires serves one write after another, and each is forwarded under a random key. When a write has
-- not taken effect, the key that it was forwarded under waits here for its retry.
CREATE TABLE unspent_forwarded_keys (
    key_id        text NOT NULL PRIMARY KEY,
    forwarded_key text NOT NULL,
    expires_at_ms integer NOT NULL
);
CREATE INDEX unspent_forwarded_keys_expiry ON unspent_forwarded_keys (expires_at_ms);

-- Writes that are unsettled at this migration reached their upstreams under the key as it was sent. Their retries must
-- carry the same one, unless another write has used it too, in which case the upstream would replay that write instead.
CREATE TABLE plainly_forwarded_keys (
    key_id      text NOT NULL PRIMARY KEY,
    fingerprint text NOT NULL,
    project     text NOT NULL,
    on_behalf_of text
);
INSERT INTO plainly_forwarded_keys (key_id, fingerprint, project, on_behalf_of)
SELECT k.id, k.fingerprint, i.project, i.on_behalf_of FROM idempotency_keys k JOIN invocations i ON i.id = k.invocation_id
WHERE k.expires_at_ms IS NULL AND i.possible_write
  AND (k.id = i.business_key_id OR NOT EXISTS (
    SELECT 1 FROM invocations other
    WHERE other.idempotency_key = i.idempotency_key AND other.id <> i.id AND other.executed AND other.possible_write
      AND (other.caller <> i.caller OR (k.turn_id IS NULL AND other.status = 'success'))));
-- Their records say which key that was. A call of a turn had `KEY#POSITION`, and its position was not stored.
UPDATE invocations SET forwarded_key = coalesce(business_key_id, idempotency_key)
WHERE possible_write AND (in_doubt OR status = 'running')
  AND (business_key_id IS NOT NULL
    OR NOT EXISTS (SELECT 1 FROM idempotency_keys k WHERE k.id = invocations.key_id AND k.turn_id IS NOT NULL));

-- A business key lasts for good once its write has taken effect. One that has expired comes back from its record, without
-- its fingerprint.
UPDATE idempotency_keys SET lifetime_ms = 1000000000000000
WHERE expires_at_ms IS NULL AND id IN (SELECT business_key_id FROM invocations WHERE possible_write);
INSERT INTO idempotency_keys AS k (id, fingerprint, invocation_id, lifetime_ms, ended_at_ms, expires_at_ms)
SELECT i.business_key_id, '', i.id, 1000000000000000, CAST(unixepoch(i.started_at, 'subsec') * 1000 + coalesce(i.duration_ms, 0) AS integer), 1000000000000000
FROM invocations i
WHERE i.id IN (
    SELECT max(id) FROM invocations
    WHERE business_key_id IS NOT NULL AND possible_write AND executed AND NOT in_doubt
      AND (status IN ('success', 'invalid_output') OR error LIKE '%Already done, and not undone%')
    GROUP BY business_key_id)
ON CONFLICT (id) DO UPDATE
SET fingerprint = CASE WHEN k.invocation_id = excluded.invocation_id THEN k.fingerprint ELSE '' END,
    invocation_id = excluded.invocation_id, lifetime_ms = excluded.lifetime_ms, ended_at_ms = excluded.ended_at_ms,
    expires_at_ms = excluded.expires_at_ms
WHERE k.expires_at_ms IS NOT NULL;

-- What a possible write produced stays as long as its record.
ALTER TABLE attachments ADD COLUMN expires boolean NOT NULL DEFAULT TRUE;
UPDATE attachments SET expires = FALSE
WHERE EXISTS (SELECT 1 FROM invocations i WHERE i.id = attachments.invocation_id AND i.possible_write);
CREATE INDEX attachments_expiring ON attachments (invocation_id) WHERE expires;

-- A sensitive value is masked only in the questions of the end user who gave it.
ALTER TABLE questions ADD COLUMN on_behalf_of text;
