-- Set where the call did not run, and its long arguments were cut down for the record.
ALTER TABLE invocations ADD COLUMN arguments_are_cut boolean;

-- Set for a cache hit or a replay whose long `extra` only the first call's record has whole.
ALTER TABLE invocations ADD COLUMN extra_is_cut boolean;

-- For a cache hit, the call whose attachment holds the same large result.
ALTER TABLE invocations ADD COLUMN result_of text;
CREATE INDEX invocations_result_of ON invocations (result_of, id) WHERE result_of IS NOT NULL;
