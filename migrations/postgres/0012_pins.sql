-- The collections whose definitions come from an MCP server or an OpenAPI URL. A row says that their first list has been
-- pinned, so that anything else is held. `format` is `mcp` or `openapi`, and `version` rises with each acceptance.
CREATE TABLE pinned_collections (
    collection text NOT NULL,
    format     text NOT NULL,
    version    bigint NOT NULL,
    -- A hash of the `from` whose source answered last. With the same `from`, an edit serves while the source is away.
    source     text,
    -- The pinned names that were not in that answer, one on each line.
    withdrawn  text NOT NULL DEFAULT '',
    PRIMARY KEY (collection, format)
);

-- Each definition of a tool or an operation that has been pinned, as JSON in its source's own words. A name's pin is the
-- one with the highest `version`. An earlier one still serves if a later one has failed the gate.
CREATE TABLE pins (
    collection   text NOT NULL,
    format       text NOT NULL,
    name         text NOT NULL,
    version      bigint NOT NULL,
    definition   text NOT NULL,
    -- The admin who accepted it. It is null for one of the first list.
    accepted_by  text,
    pinned_at_ms bigint NOT NULL,
    PRIMARY KEY (collection, format, name, version)
);
