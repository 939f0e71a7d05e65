-- The skills and collections that an admin has switched off.
CREATE TABLE disabled_skills (
    name    text NOT NULL PRIMARY KEY,
    done_by text NOT NULL,
    reason  text,
    at_ms   bigint NOT NULL
);

-- The skills that serve a chosen revision, whatever is on the mount.
CREATE TABLE pinned_revisions (
    name           text NOT NULL PRIMARY KEY,
    revision       text NOT NULL,
    digest         text NOT NULL,
    member         text NOT NULL,
    -- A JSON list of the callers who get the newest revision instead.
    except_callers text NOT NULL,
    done_by        text NOT NULL,
    reason         text,
    at_ms          bigint NOT NULL
);

-- These say where the files of an earlier revision are. The digest is null for one whose files were not kept.
ALTER TABLE revision_history ADD COLUMN digest text;
ALTER TABLE revision_history ADD COLUMN member text NOT NULL DEFAULT '';
UPDATE revision_history SET digest = good.digest, member = good.member
FROM last_good_revisions AS good
WHERE good.name = revision_history.name AND good.revision = revision_history.revision;
