-- Each erasure of one end user's data in one project. It covers the requests that arrived before `before_ms`.
CREATE TABLE erasures (
    -- It rises in the order of the commits, so that a replica which follows it misses none.
    before_ms    bigint NOT NULL PRIMARY KEY,
    project      text NOT NULL,
    on_behalf_of text NOT NULL,
    -- The first id of a record from that time on.
    before_id    text NOT NULL,
    erased_by    text NOT NULL,
    -- JSON: how much there was to erase, and the callers who may have acted for the user.
    counts       text NOT NULL,
    callers      text NOT NULL,
    is_finished  boolean NOT NULL,
    -- Whether it ended with bytes of the data possibly left in SQLite's files.
    needs_compaction boolean NOT NULL DEFAULT FALSE,
    -- When a replica last worked on it. Another takes over once this is old.
    worked_at_ms bigint NOT NULL
);
CREATE INDEX erasures_user ON erasures (project, on_behalf_of);
CREATE INDEX erasures_unfinished ON erasures (before_ms) WHERE NOT is_finished;

ALTER TABLE invocations ADD COLUMN erased boolean NOT NULL DEFAULT FALSE;
-- When the request of an end user's call arrived. A step, or a later call of a turn, can start long after that.
ALTER TABLE invocations ADD COLUMN asked_at_ms bigint;
ALTER TABLE questions ADD COLUMN asked_at_ms bigint;
ALTER TABLE approvals ADD COLUMN erased boolean NOT NULL DEFAULT FALSE;

CREATE INDEX invocations_user ON invocations (on_behalf_of, project, id) WHERE on_behalf_of IS NOT NULL;
CREATE INDEX invocations_replay_of ON invocations (replay_of) WHERE replay_of IS NOT NULL;
CREATE INDEX approvals_by_user ON approvals (on_behalf_of, project) WHERE on_behalf_of IS NOT NULL;
CREATE INDEX questions_user ON questions (on_behalf_of, project) WHERE on_behalf_of IS NOT NULL;
CREATE INDEX files_by_user ON files (on_behalf_of, project) WHERE on_behalf_of IS NOT NULL;

-- How many writes each upstream has had. A cached read is served only while its upstreams' counts stand.
CREATE TABLE upstream_writes (
    upstream text NOT NULL PRIMARY KEY,
    writes   bigint NOT NULL
);

-- Setting `erased` empties a row, and the triggers below keep it empty. They are what stops a call that was running
-- during an erasure from storing the data again, on whichever replica and however late it ends.
CREATE TRIGGER erase_new_record AFTER INSERT ON invocations
WHEN NOT NEW.erased AND (
    NEW.on_behalf_of IS NOT NULL AND EXISTS (
        SELECT 1 FROM erasures e WHERE e.project = NEW.project AND e.on_behalf_of = NEW.on_behalf_of
        AND (NEW.id < e.before_id OR NEW.asked_at_ms < e.before_ms))
    OR NEW.replay_of IS NOT NULL AND (SELECT erased FROM invocations WHERE id = NEW.replay_of))
BEGIN
    UPDATE invocations SET erased = TRUE WHERE id = NEW.id;
END;

CREATE TRIGGER erase_record AFTER UPDATE ON invocations
WHEN NEW.erased
    OR NEW.on_behalf_of IS NOT NULL AND EXISTS (
        SELECT 1 FROM erasures e WHERE e.project = NEW.project AND e.on_behalf_of = NEW.on_behalf_of
        AND (NEW.id < e.before_id OR NEW.asked_at_ms < e.before_ms))
    OR NEW.replay_of IS NOT NULL AND (SELECT erased FROM invocations WHERE id = NEW.replay_of)
BEGIN
    -- The call may have asked for an approval after the erasure had been through those.
    UPDATE approvals SET erased = TRUE
    WHERE NEW.status = 'confirmation_required'
      AND id = CASE WHEN json_valid(NEW.error) THEN NEW.error ->> '$.details.approval_id' END;
    UPDATE invocations SET
        erased = TRUE, reason = NULL, arguments = NULL, arguments_are_cut = NULL, repairs = NULL, normalized = NULL,
        result = NULL, result_is_digest = FALSE, result_of = NULL, extra = NULL, extra_is_cut = NULL,
        files = NULL, progress = NULL, logs = NULL,
        -- These two details say which writes may have run, which whoever resolves the call must still know.
        error = CASE WHEN error IS NOT NULL THEN json_patch(
            json_object('code', status, 'retryable', json('false'), 'message', 'The details of this error were erased.',
                        'details', json_object('erased', json('true'))),
            CASE WHEN json_valid(error) THEN json_object('details', json_object(
                'may_have_run', error -> '$.details.may_have_run', 'writes', error -> '$.details.writes')) ELSE '{}' END) END,
        approval = CASE WHEN json_valid(approval) THEN json_set(approval, '$.note', NULL) END,
        resolution = CASE WHEN json_valid(resolution) THEN json_set(resolution, '$.note', '') END
    WHERE id = NEW.id;
END;

-- An approval that is still open expires, since nobody can see any more what it would allow.
CREATE TRIGGER erase_approval AFTER UPDATE ON approvals WHEN NEW.erased
BEGIN
    UPDATE approvals SET
        arguments = 'null', reason = NULL, note = NULL, files = NULL,
        expires_at_ms = CASE WHEN status IN ('pending', 'approved')
                        THEN min(expires_at_ms, CAST(unixepoch('subsec') * 1000 AS integer)) ELSE expires_at_ms END
    WHERE id = NEW.id;
END;

CREATE TRIGGER skip_erased_attachment BEFORE INSERT ON attachments
WHEN (SELECT erased FROM invocations WHERE id = NEW.invocation_id)
BEGIN
    SELECT RAISE(IGNORE);
END;

CREATE TRIGGER skip_erased_question BEFORE INSERT ON questions
WHEN NEW.on_behalf_of IS NOT NULL AND EXISTS (
    SELECT 1 FROM erasures e WHERE e.project = NEW.project AND e.on_behalf_of = NEW.on_behalf_of
    AND NEW.asked_at_ms < e.before_ms)
BEGIN
    SELECT RAISE(IGNORE);
END;
