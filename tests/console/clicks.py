"""Double clicks, reloads and the Back button on the console's buttons. The last argument names the scenario."""

from pathlib import Path

from browser import MORE_ARGUMENTS, URL, call, get, look, opened, press, shows, sign_in
from playwright.sync_api import Locator, Page, expect

EFFECTS, SCENARIO = MORE_ARGUMENTS
# Milliseconds between two clicks. With `None` the second waits for the next page, however slow this machine is.
PAUSES = [0, 300, 450, None]
WIDTHS = [1280, 375]


def effects() -> list[str]:
    return Path(EFFECTS).read_text(encoding="utf-8").splitlines() if Path(EFFECTS).exists() else []


def button(page: Page, name: str) -> Locator:
    return page.get_by_role("button", name=name).first


def middle(target: Locator) -> tuple[float, float]:
    # Hovering waits until the target takes clicks.
    target.hover()
    box = target.bounding_box()
    assert box
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def double_click(page: Page, name: str, pause: int | None) -> None:
    point = middle(button(page, name))
    with page.expect_event("load"):
        page.mouse.click(*point)
        if pause is not None:
            page.wait_for_timeout(pause)
            page.mouse.click(*point)
    if pause is None:
        page.evaluate("document.getAnimations().forEach(it => it.finish())")
        page.mouse.click(*point)
    # No event says that a click did nothing, so what it may have sent gets time to arrive.
    page.wait_for_timeout(500)
    page.wait_for_load_state()


def decide(page: Page) -> None:
    for order in range(20):
        call("refund", order=order)
    decided = 0
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 800})
        for name in "Approve", "Deny":
            for pause in PAUSES:
                page.goto(URL + "/ui/approvals")
                double_click(page, name, pause)
                page.reload()
                page.go_back()
                decided += 1
                assert len(get("/approvals?status=pending")["items"]) == 20 - decided, (width, name, pause)
    page.goto(URL + "/ui/approvals")
    press(page, "Approve")
    look(page, "decided")


def run(page: Page) -> None:
    expected = []
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 1400})
        for pause in PAUSES:
            page.goto(URL + "/ui/skills/pay")
            page.locator("[name='arg.amount']").fill("5")
            double_click(page, "Run for real", pause)
            expected.append("5 None")
            assert effects() == expected, (width, pause)
    page.reload()
    press(page, "Run for real")
    shows(page, "did not run again")
    look(page, "repeated")
    assert effects() == expected

    page.get_by_label("Run it once more").check()
    double_click(page, "Run for real", None)
    page.reload()
    press(page, "Validate only")
    press(page, "Run for real")
    assert effects() == [*expected, "5 None"]
    page.locator("[name='arg.amount']").fill("6")
    press(page, "Run for real")
    assert effects() == [*expected, "5 None", "6 None"]


def go_back(page: Page) -> None:
    page.goto(URL + "/ui/skills/pay")
    for amount in "5", "5", "6":
        page.locator("[name='arg.amount']").fill(amount)
        press(page, "Run for real")
        page.go_back()
        page.reload()
    assert effects() == ["5 None", "6 None"]


def leave_nothing_behind(page: Page) -> None:
    page.goto(URL + "/ui/skills/pay")
    page.locator("[name='arg.pin']").fill("s3cret-pin")
    press(page, "Sign out")
    page.go_back(wait_until="commit")
    assert "/ui/login" in page.url, page.url


def follow_a_link(page: Page) -> None:
    """The second half of a double click on a link may land on any part of the next page."""
    call("refund", order=1)
    # The browser's animations stand still, so the moment after a page has appeared lasts for the whole test.
    session = page.context.new_cdp_session(page)
    session.send("Animation.setPlaybackRate", {"playbackRate": 0})
    for start, link, name in ("/ui/skills", "pay", "Run for real"), ("/ui/skills", "Approvals", "Approve"):
        page.goto(URL + start)
        with page.expect_navigation():
            page.get_by_role("link", name=link, exact=True).click()
        button(page, name).click(force=True)
        page.wait_for_timeout(500)
    assert (effects(), len(get("/approvals?status=pending")["items"])) == ([], 1)


def keep_a_sensitive_value(page: Page) -> None:
    # In a window this tall, the page does not scroll to its answer.
    page.set_viewport_size({"width": 1280, "height": 1400})
    page.goto(URL + "/ui/skills/pay")
    page.locator("[name='arg.amount']").fill("5")
    page.locator("[name='arg.pin']").fill("s3cret-pin")
    double_click(page, "Validate only", None)
    expect(page.get_by_label("Leave pin out")).not_to_be_checked()
    for name in "Validate only", "Run for real", "Run for real":
        press(page, name)
        assert "s3cret-pin" not in page.content()
    assert effects() == ["5 s3cret-pin"]
    look(page, "kept")
    page.locator("[name='arg.pin']").fill("another")
    press(page, "Run for real")
    page.get_by_label("Leave pin out").check()
    press(page, "Validate only")
    press(page, "Run for real")
    assert effects() == ["5 s3cret-pin", "5 another", "5 None"]


def stay_in_doubt(page: Page) -> None:
    page.goto(URL + "/ui/skills/pay")
    steps = [("13", "Run for real"), ("13", "Validate only"), ("13", "Run for real"), ("x", "Run for real")]
    for amount, name in [*steps, ("6", "Run for real"), ("13", "Run for real")]:
        page.locator("[name='arg.amount']").fill(amount)
        press(page, name)
    assert effects() == ["13 None", "6 None"]
    shows(page, "may or may not have taken effect")
    expect(page.get_by_label("Run it once more")).to_have_count(0)


def resolve_and_replay(page: Page) -> None:
    for number in range(len(PAUSES) + 1):
        call("pay", f"key-{number}", amount=13)
    for number, pause in enumerate(PAUSES):
        page.goto(URL + "/ui/doubt")
        page.get_by_label("What you found").first.select_option("not_applied")
        page.get_by_label("How you checked").first.fill("Nothing was paid")
        double_click(page, "Resolve", pause)
        page.reload()
        page.go_back()
        assert len(get("/audit?in_doubt=true")["items"]) == len(PAUSES) - number, pause
    page.goto(URL + "/ui/doubt")
    expect(page.get_by_label("How you checked")).to_have_value("")

    page.goto(URL + "/ui/invocations/" + call("echo")["meta"]["invocation_id"])
    double_click(page, "Replay", None)
    shows(page, "No difference")
    assert len(get("/audit?skill=echo")["items"]) == 2


with opened(back_forward_cache=SCENARIO == "leave_nothing_behind") as page:
    sign_in(page)
    globals()[SCENARIO](page)
print("done")
