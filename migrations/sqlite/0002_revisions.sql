-- The last revision that served from each place on a mount. A row goes when its skill is deleted.
CREATE TABLE last_good_revisions (
    root     text NOT NULL,
    path     text NOT NULL,
    -- Identifies the directory that was mounted at `root`, to tell an emptied volume from a missing one.
    volume   text NOT NULL,
    name     text NOT NULL,
    version  text,
    revision text NOT NULL,
    digest   text NOT NULL,
    -- Since when this place has had this name. Of two places with one name, the earlier serves.
    since_ms bigint NOT NULL,
    PRIMARY KEY (root, path)
);
CREATE INDEX last_good_revisions_by_digest ON last_good_revisions (digest);

CREATE TABLE revision_history (
    name          text NOT NULL,
    revision      text NOT NULL,
    version       text,
    first_live_ms bigint NOT NULL,
    last_live_ms  bigint NOT NULL,
    PRIMARY KEY (name, revision)
);

-- Snapshots as tar archives, in parts.
CREATE TABLE archives (
    digest   text PRIMARY KEY,
    complete boolean NOT NULL,
    used_ms  bigint NOT NULL
);
CREATE TABLE archive_parts (
    digest  text NOT NULL REFERENCES archives ON DELETE CASCADE,
    number  bigint NOT NULL,
    content blob NOT NULL,
    PRIMARY KEY (digest, number)
);

CREATE TABLE replicas (
    name    text PRIMARY KEY,
    seen_ms bigint NOT NULL,
    -- JSON: {"skill": {"revision": ..., "status": ...}}
    skills  text NOT NULL
);
