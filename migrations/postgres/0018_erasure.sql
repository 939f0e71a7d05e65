-- Each erasure of one end user's data in one project. It covers the requests that arrived before `before_ms`.
CREATE TABLE erasures (
    -- It rises in the order of the commits, so that a replica which follows it misses none.
    before_ms    bigint NOT NULL PRIMARY KEY,
    project      text NOT NULL,
    on_behalf_of text NOT NULL,
    -- The first id of a record from that time on.
    before_id    text COLLATE "C" NOT NULL,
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
--
-- Whoever stores a user's data shares this lock until it commits, and an erasure takes it alone as it begins. So the
-- data is either committed before the erasure looks for it, or its writer sees the erasure.
CREATE FUNCTION user_lock(project text, on_behalf_of text) RETURNS bigint LANGUAGE sql IMMUTABLE
AS $$ SELECT hashtextextended(project || ' ' || on_behalf_of, 0) $$;

CREATE FUNCTION erasure_covers(its_project text, its_user text, its_id text, asked_at_ms bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF its_user IS NULL THEN
        RETURN FALSE;
    END IF;
    PERFORM pg_advisory_xact_lock_shared(user_lock(its_project, its_user));
    RETURN EXISTS (SELECT 1 FROM erasures WHERE project = its_project AND on_behalf_of = its_user
                   AND (its_id COLLATE "C" < before_id OR asked_at_ms < before_ms));
END
$$;

CREATE FUNCTION erase_record() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    -- Only a copy of the database inserts a record that is erased already.
    IF TG_OP = 'INSERT' AND NEW.erased THEN
        RETURN NEW;
    END IF;
    IF NOT NEW.erased THEN
        NEW.erased := erasure_covers(NEW.project, NEW.on_behalf_of, NEW.id, NEW.asked_at_ms);
    END IF;
    IF NOT NEW.erased AND NEW.replay_of IS NOT NULL THEN
        NEW.erased := coalesce((SELECT erased OR erasure_covers(project, on_behalf_of, id, asked_at_ms)
                                FROM invocations WHERE id = NEW.replay_of COLLATE "C"), FALSE);
    END IF;
    IF NOT NEW.erased THEN
        RETURN NEW;
    END IF;
    -- The call may have asked for an approval after the erasure had been through those.
    IF NEW.status = 'confirmation_required' THEN
        UPDATE approvals SET erased = TRUE WHERE id = NEW.error #>> '{details,approval_id}';
    END IF;
    NEW.reason := NULL;
    NEW.arguments := NULL;
    NEW.arguments_exact := NULL;
    NEW.arguments_are_cut := NULL;
    NEW.repairs := NULL;
    NEW.normalized := NULL;
    NEW.result := NULL;
    NEW.result_exact := NULL;
    NEW.result_is_digest := FALSE;
    NEW.result_of := NULL;
    NEW.extra := NULL;
    NEW.extra_is_cut := NULL;
    NEW.files := NULL;
    NEW.progress := NULL;
    NEW.logs := NULL;
    -- These two details say which writes may have run, which whoever resolves the call must still know.
    IF NEW.error IS NOT NULL THEN
        NEW.error := jsonb_strip_nulls(jsonb_build_object(
            'code', NEW.status, 'retryable', FALSE, 'message', 'The details of this error were erased.',
            'details', jsonb_build_object('erased', TRUE,
                'may_have_run', NEW.error #> '{details,may_have_run}', 'writes', NEW.error #> '{details,writes}')));
    END IF;
    NEW.approval := NEW.approval || '{"note": null}';
    NEW.resolution := NEW.resolution || '{"note": ""}';
    RETURN NEW;
END
$$;
CREATE TRIGGER erase_record BEFORE INSERT OR UPDATE ON invocations FOR EACH ROW
WHEN (NEW.erased OR NEW.on_behalf_of IS NOT NULL OR NEW.replay_of IS NOT NULL) EXECUTE FUNCTION erase_record();

-- An approval that is still open expires, since nobody can see any more what it would allow.
CREATE FUNCTION erase_approval() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.arguments := 'null';
    NEW.reason := NULL;
    NEW.note := NULL;
    NEW.files := NULL;
    IF NEW.status IN ('pending', 'approved') THEN
        NEW.expires_at_ms := least(NEW.expires_at_ms, floor(extract(epoch FROM statement_timestamp()) * 1000));
    END IF;
    RETURN NEW;
END
$$;
CREATE TRIGGER erase_approval BEFORE UPDATE ON approvals FOR EACH ROW WHEN (NEW.erased) EXECUTE FUNCTION erase_approval();

CREATE FUNCTION skip_erased_attachment() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF (SELECT erased FROM invocations WHERE id = NEW.invocation_id) THEN
        RETURN NULL;
    END IF;
    RETURN NEW;
END
$$;
CREATE TRIGGER skip_erased_attachment BEFORE INSERT ON attachments FOR EACH ROW EXECUTE FUNCTION skip_erased_attachment();

CREATE FUNCTION skip_erased_question() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF erasure_covers(NEW.project, NEW.on_behalf_of, NULL, NEW.asked_at_ms) THEN
        RETURN NULL;
    END IF;
    RETURN NEW;
END
$$;
CREATE TRIGGER skip_erased_question BEFORE INSERT ON questions FOR EACH ROW
WHEN (NEW.on_behalf_of IS NOT NULL) EXECUTE FUNCTION skip_erased_question();
