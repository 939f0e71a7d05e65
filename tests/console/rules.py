"""An operator follows a budget's warning to its account and its calls, and a policy to what it has stopped."""

from browser import call, go, look, opened, seen, shows, sign_in

for amount in (99.95, 750, 6000, 150.05):
    call("refund", amount=amount)

with opened() as page:
    sign_in(page)
    page.get_by_role("link", name="The budget daily-refunds is nearly spent.").click()
    shows(page, "At most 300 of params.amount in 24h", "nearly spent", "250", "No end user", "params.amount > 5000")
    look(page, "rules")
    page.get_by_label("Caller or end user").fill("<i id=injected>")
    page.get_by_role("button", name="Find their accounts").click()
    shows(page, "They have spent nothing")
    look(page, "rules-of-one-user")
    page.get_by_role("link", name="too-large").click()
    shows(page, "policy_denied", "6000")
    go(page, "Approvals")
    shows(page, "Nothing waits")
    call("refund", amount=42)
    page.reload()
    shows(page, "required by the policy the-answer")
    look(page, "approval-by-policy")

print(len(seen), "pages were seen")
