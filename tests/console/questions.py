"""Asks the console what an operator would, and follows its links and forms to the answer."""

from pathlib import Path

from browser import MORE_ARGUMENTS, URL, call, get, go, look, opened, press, shows, sign_in
from playwright.sync_api import Page, expect

[SKILLS] = MORE_ARGUMENTS


def another_tab(page: Page, address: str) -> Page:
    tab = page.context.new_page()
    tab.goto(address)
    return tab


def count_the_refunds_of_an_order(page: Page) -> None:
    for number, end in enumerate(["well", "fail", "fail", "crash"]):
        call("refund", f"key-{number}", order=81, end=end)
    page.goto(URL + "/ui/audit?argument=order%3D81&limit=2")
    shows(page, "Found: 4, of which 1 succeeded, 2 failed, 1 in doubt, 0 did not run.")
    look(page, "totals")
    go(page, "Overview")
    look(page, "overview-links")
    page.locator(".chart rect.bad").last.click()
    shows(page, "of which 0 succeeded")
    go(page, "Overview")
    page.get_by_role("row").filter(has_text="refund").get_by_role("link", name="3").click()
    shows(page, "Found: 3, of which 0 succeeded, 2 failed, 1 in doubt")


def come_second(page: Page) -> None:
    asked = call("refund", "large", order=101)
    go(page, "Approvals")
    first = another_tab(page, page.url)
    first.get_by_label("Note").fill("No receipt")
    press(first, "Deny")
    first.goto(URL + "/ui/doubt")
    page.get_by_label("Note").fill("A loyal customer")
    press(page, "Approve")
    shows(page, "already denied by `admin`", "No receipt", "A loyal customer")
    look(page, "decided-second")

    go(page, "In doubt")
    for tab, outcome, note in (first, "applied", "It is in the books"), (page, "not_applied", "Found nothing"):
        tab.get_by_label("What you found").select_option(outcome)
        tab.get_by_label("How you checked").fill(note)
        press(tab, "Resolve")
    first.close()
    shows(page, "already resolved as `applied` by `admin`", "It is in the books", "Found nothing")
    look(page, "resolved-second")
    page.goto(URL + "/ui/invocations/" + asked["meta"]["invocation_id"])
    shows(page, "denied by admin", "No receipt")
    look(page, "denied")


def give_feedback_twice(page: Page) -> None:
    page.get_by_label("Rating").select_option("bad")
    page.get_by_label("The skill it should have used").fill("notte")
    page.get_by_label("Note").fill("They only wanted a word")
    press(page, "Save feedback")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    look(page, "feedback-refused")
    page.get_by_label("The skill it should have used").fill("note")
    press(page, "Save feedback")
    page.get_by_label("Rating").select_option("good")
    page.get_by_label("Note").fill("On second thoughts")
    press(page, "Save feedback")
    go(page, "Feedback")
    shows(page, "Should have used note. They only wanted a word", "On second thoughts")
    look(page, "feedback")


def try_a_write_that_needs_approval(page: Page) -> None:
    page.goto(URL + "/ui/skills/refund")
    page.locator("[name='arg.order']").fill("102")
    press(page, "Run for real")
    look(page, "try-waiting")
    with page.expect_popup() as popup:
        page.get_by_role("link", name="its approval").click()
    press(popup.value, "Approve")
    look(popup.value, "try-approved")
    press(page, "Continue")
    shows(page, "Answer success")
    press(popup.value, "Run it now")
    shows(popup.value, "refund success")
    popup.value.close()
    assert get("/audit/totals?arg.order=102")["succeeded"] == 1


def send_awkward_values(page: Page) -> None:
    page.goto(URL + "/ui/skills/note")
    page.locator("[name='arg.text']").fill("\nDear Ann,\n\n  thanks ")
    page.get_by_label("How to send subject").select_option("empty")
    page.get_by_label("How to send zip").select_option("null")
    page.locator("[name='arg.copies']").fill("some")
    press(page, "Run")
    shows(page, "invalid_arguments")
    page.locator("[name='arg.copies']").fill("2")
    press(page, "Run")
    sent = {"text": "\nDear Ann,\n\n  thanks ", "subject": "", "zip": None, "copies": 2}
    assert get("/audit?limit=1")["items"][0]["result"] == sent
    look(page, "try-values")


def find_a_skill_among_many(page: Page) -> None:
    Path(SKILLS, "note/skill.yaml").write_text("timeout: soon", encoding="utf-8")
    go(page, "Skills")
    page.get_by_role("link", name="Next").click()
    shows(page, "101 to 153 of 153")
    page.get_by_role("searchbox").fill("custmer notes")
    press(page, "Filter")
    shows(page, "1 to 1 of 1")
    while get("/skills/note")["status"] != "stale":
        page.wait_for_timeout(50)
    page.reload()
    look(page, "skills-filtered")
    page.get_by_role("link", name="note", exact=True).click()
    shows(page, "the last good one still does")
    look(page, "stale")


def ask_why(page: Page) -> None:
    page.goto(URL + "/ui/invocations/" + call("clock")["meta"]["invocation_id"])
    press(page, "Replay")
    shows(page, "only the first 100 differences")
    go(page, "Routing")
    page.get_by_label("A user's request").fill("Give the customer their money back")
    page.get_by_label("The skill that you expect").fill("refund")
    press(page, "Route")
    shows(page, "ranks higher", "applicable_scenes", '"money"')
    look(page, "routing-why")
    page.goto(URL + "/ui/aproval")
    shows(page, "The console has no page /ui/aproval")
    look(page, "not-found")


with opened(expected_statuses=(400, 404)) as page:
    sign_in(page)
    for task in (
        count_the_refunds_of_an_order,
        come_second,
        give_feedback_twice,
        try_a_write_that_needs_approval,
        send_awkward_values,
        find_a_skill_among_many,
        ask_why,
    ):
        task(page)
print("done")
