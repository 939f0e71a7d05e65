-- The collections whose definitions come from an MCP server or an OpenAPI URL. A row says that their first list has been
-- pinned, so that anything else is held. `format` is `mcp` or `openapi`, and `version` rises with each acceptance.
CREATE TABLE pinned_collections (
    collection text NOT NULL,
    format     text NOT NULL,
    version    bigint NOT NULL,
    -- A hash of the `from` whose source answered last. With the same `from`, an edit serves while the source is away.
    source     text,
    PRIMARY KEY (collection, format)
);

-- The definition that each tool or operation serves with, as JSON in its source's own words.
CREATE TABLE pins (
    collection   text NOT NULL,
    format       text NOT NULL,
    name         text NOT NULL,
    definition   text NOT NULL,
    -- The admin who accepted it. It is null for one of the first list.
    accepted_by  text,
    pinned_at_ms bigint NOT NULL,
    PRIMARY KEY (collection, format, name)
);
