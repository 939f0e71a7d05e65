-- The end user whom a key's caller is. It is null for a caller that may name any.
ALTER TABLE api_keys ADD COLUMN end_user text;
