-- One place on a mount can hold a collection, each of whose members has a last good revision of its own.
-- `member` is the function's name, or empty for a skill that is not a member of a collection.
ALTER TABLE last_good_revisions
    ADD COLUMN member text NOT NULL DEFAULT '',
    DROP CONSTRAINT last_good_revisions_pkey,
    ADD PRIMARY KEY (root, path, member);
