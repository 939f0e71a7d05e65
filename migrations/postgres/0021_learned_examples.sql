-- A routed question that a call has confirmed for a skill. Its text stays in the question, so whatever deletes that,
-- be it retention or an erasure, deletes the example too.
CREATE TABLE learned_examples (
    -- A version 7 UUID from when it was learned.
    id            text COLLATE "C" NOT NULL PRIMARY KEY,
    question_id   text COLLATE "C" NOT NULL UNIQUE REFERENCES questions ON DELETE CASCADE,
    invocation_id text NOT NULL,
    project       text NOT NULL,
    skill         text NOT NULL,
    caller        text NOT NULL,
    on_behalf_of  text,
    -- The text's embedding, and a hash of the model that made it. Any replica may fill them in.
    model         text,
    embedding     bytea
);
CREATE INDEX learned_examples_project ON learned_examples (project, skill, id);

-- A question is learned once, so that an example which an admin has deleted does not come back.
ALTER TABLE questions ADD COLUMN was_learned boolean NOT NULL DEFAULT FALSE;
