-- One place on a mount can hold a collection, each of whose members has a last good revision of its own.
-- SQLite cannot change a primary key, so the table is made anew.
CREATE TABLE last_good_members (
    root     text NOT NULL,
    path     text NOT NULL,
    -- The function's name, or empty for a skill that is not a member of a collection.
    member   text NOT NULL DEFAULT '',
    -- Identifies the directory that was mounted at `root`, to tell an emptied volume from a missing one.
    volume   text NOT NULL,
    name     text NOT NULL,
    version  text,
    revision text NOT NULL,
    digest   text NOT NULL,
    -- Since when this place has had this name. Of two places with one name, the earlier serves.
    since_ms bigint NOT NULL,
    PRIMARY KEY (root, path, member)
);
INSERT INTO last_good_members (root, path, volume, name, version, revision, digest, since_ms)
SELECT root, path, volume, name, version, revision, digest, since_ms FROM last_good_revisions;
DROP TABLE last_good_revisions;
ALTER TABLE last_good_members RENAME TO last_good_revisions;
CREATE INDEX last_good_revisions_by_digest ON last_good_revisions (digest);
