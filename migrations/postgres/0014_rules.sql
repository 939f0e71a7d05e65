-- The names of the policies that matched a call, and of the budgets that it has spent from, as JSON lists.
ALTER TABLE invocations ADD COLUMN policies text;
ALTER TABLE invocations ADD COLUMN budgets text;
-- The names of the policies that asked for an approval, as a JSON list.
ALTER TABLE approvals ADD COLUMN policies text;

-- What one project, caller or end user has spent of one budget.
CREATE TABLE budget_accounts (
    -- A hash of the next four columns.
    id             text COLLATE "C" PRIMARY KEY,
    budget         text NOT NULL,
    per            text NOT NULL,
    project        text NOT NULL,
    holder         text,
    -- The exact total of the account's rows in budget_spends, including any that have expired.
    spent          text NOT NULL,
    -- Until then, operators are not warned of this account again.
    quiet_until_ms bigint NOT NULL
);
CREATE INDEX budget_accounts_budget ON budget_accounts (budget, project);

-- What each call has spent, until that leaves its budget's window or is given back.
CREATE TABLE budget_spends (
    invocation_id text COLLATE "C" NOT NULL,
    account_id    text COLLATE "C" NOT NULL,
    amount        text NOT NULL,
    expires_at_ms bigint NOT NULL,
    PRIMARY KEY (invocation_id, account_id)
);
CREATE INDEX budget_spends_account ON budget_spends (account_id, expires_at_ms);
CREATE INDEX budget_spends_expiry ON budget_spends (expires_at_ms);
