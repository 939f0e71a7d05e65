-- What has happened beside calls, for the event feed. It holds names and ids, and none of a user's content.
CREATE TABLE events (
    id           text COLLATE "C" NOT NULL PRIMARY KEY,
    -- The same numbering as that of records, by which the feed is followed.
    write_number bigint NOT NULL,
    at_ms        bigint NOT NULL,
    type         text NOT NULL,
    -- Who did it. It is null for what the gateway did by itself.
    done_by      text,
    -- It is null for an event that concerns every project.
    project      text,
    skill        text,
    -- Whose call or approval it is about, which decides who may read it.
    caller       text,
    on_behalf_of text,
    -- A JSON object.
    details      text NOT NULL
);
CREATE INDEX events_write_number ON events (write_number);
CREATE INDEX events_at ON events (at_ms);

-- The events that the webhook's receiver has refused, and that are to be tried again.
CREATE TABLE webhook_retries (
    event_id         text COLLATE "C" NOT NULL PRIMARY KEY,
    -- The event as the feed gives it, in JSON.
    event            text NOT NULL,
    -- How it was last refused.
    problem          text NOT NULL,
    refusals         bigint NOT NULL,
    first_refused_ms bigint NOT NULL,
    due_ms           bigint NOT NULL
);
CREATE INDEX webhook_retries_due ON webhook_retries (due_ms);

-- Whether the feed has been told that the approval has expired. It is not told of those that did before it existed.
ALTER TABLE approvals ADD COLUMN expiry_is_announced boolean NOT NULL DEFAULT FALSE;
UPDATE approvals SET expiry_is_announced = TRUE
WHERE status IN ('pending', 'approved') AND expires_at_ms <= CAST(extract(epoch FROM statement_timestamp()) * 1000 AS bigint);
CREATE INDEX approvals_to_expire ON approvals (expires_at_ms)
WHERE status IN ('pending', 'approved') AND NOT expiry_is_announced;

-- The feed reads a finished call from its record, so that a call costs no second row. The few records that are written
-- again move on in the order of writes. Their event is copied here first, so that it keeps its place and its content.
-- An outcome that arrives after the call was given up is an event of its own.
CREATE FUNCTION keep_finished_call() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO events (id, write_number, at_ms, type, done_by, project, skill, caller, on_behalf_of, details)
    SELECT old.id, coalesce(old.write_number, new.write_number, 0),
           CAST(date_part('epoch', old.started_at) * 1000 AS bigint) + CAST(floor(coalesce(old.duration_ms, 0)) AS bigint),
           'call.finished', old.caller, old.project, old.skill, old.caller, old.on_behalf_of, CAST(json_build_object(
               'invocation_id', old.id, 'status', old.status, 'executed', old.executed,
               'cached', old.cached, 'in_doubt', old.in_doubt,
               'replay_of', old.replay_of, 'parent_id', old.parent_id) AS text)
    WHERE NOT EXISTS (SELECT 1 FROM events WHERE id = old.id);

    INSERT INTO events (id, write_number, at_ms, type, done_by, project, skill, caller, on_behalf_of, details)
    SELECT new.id || '.settled', new.write_number, CAST(extract(epoch FROM statement_timestamp()) * 1000 AS bigint),
           'call.settled', NULL, new.project, new.skill, new.caller, new.on_behalf_of, CAST(json_build_object(
               'invocation_id', new.id, 'status', new.status, 'executed', new.executed,
               'cached', new.cached, 'in_doubt', new.in_doubt,
               'replay_of', new.replay_of, 'parent_id', new.parent_id) AS text)
    WHERE new.status NOT IN (old.status, 'running') AND new.resolution IS NULL
          AND NOT EXISTS (SELECT 1 FROM events WHERE id = new.id || '.settled');
    RETURN NULL;
END
$$;
CREATE TRIGGER rewritten AFTER UPDATE OF write_number, in_doubt ON invocations
FOR EACH ROW WHEN (old.status <> 'running') EXECUTE FUNCTION keep_finished_call();
