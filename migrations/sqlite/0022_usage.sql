-- The tokens that a call has spent on models, as JSON.
ALTER TABLE invocations ADD COLUMN usage text;

DROP VIEW audit_log;
CREATE VIEW audit_log AS
SELECT id, started_at, duration_ms, skill, version, revision, caller, project, on_behalf_of, conversation_id, parent_id,
       request_id, replica, idempotency_key, reason, arguments, repairs,
       coalesce(normalized, arguments) AS normalized, status, executed, cached, in_doubt, replay_of,
       attempts, result, result_is_digest, error, logs, approval, approval ->> 'decided_by' AS approval_decided_by,
       resolution, usage, CAST(usage ->> 'input_tokens' AS bigint) AS input_tokens,
       CAST(usage ->> 'output_tokens' AS bigint) AS output_tokens
FROM invocations;
