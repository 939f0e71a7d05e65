-- A routed question that a call has confirmed for a skill. Its text stays in the question, so whatever deletes that,
-- be it retention or an erasure, deletes the example too.
CREATE TABLE learned_examples (
    -- A version 7 UUID from when it was learned.
    id            text NOT NULL PRIMARY KEY,
    question_id   text NOT NULL UNIQUE REFERENCES questions ON DELETE CASCADE,
    invocation_id text NOT NULL,
    project       text NOT NULL,
    skill         text NOT NULL,
    caller        text NOT NULL,
    on_behalf_of  text,
    -- A random number. The sum of a project's tells a replica whether any of its examples has come or gone.
    checksum      integer NOT NULL,
    -- The text's embedding, and a hash of the model that made it. Any replica may fill them in.
    model         text,
    embedding     blob
);
CREATE INDEX learned_examples_project ON learned_examples (project, skill, id, checksum);

-- A question is learned once, so that an example which an admin has deleted does not come back.
ALTER TABLE questions ADD COLUMN was_learned boolean NOT NULL DEFAULT FALSE;

-- The feedback which says that this skill was wrong for the question. It also holds against the times that the caller
-- asked the same before.
ALTER TABLE questions ADD COLUMN objection_id text;
ALTER TABLE questions ADD COLUMN objected_skill text;
CREATE INDEX questions_objected ON questions (objected_skill, caller, objection_id) WHERE objection_id IS NOT NULL;
