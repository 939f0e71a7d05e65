"""Uses every page of the console in Chromium, as an operator would."""

from browser import ADMIN, URL, call, go, look, opened, post, seen, shows
from playwright.sync_api import expect

MARKUP = '"></textarea><img src=x id=injected><script>document.title = "injected"</script>'


def sign_in_and_find_nothing(page):
    page.goto(URL + "/ui/doubt")
    look(page, "login")
    page.keyboard.type(ADMIN)
    page.keyboard.press("Enter")
    shows(page, "Nothing is in doubt")
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip to the content")).to_be_focused()
    for label, advice in ("Audit log", "No calls yet"), ("Approvals", "Nothing waits"), ("Overview", "No calls in"):
        go(page, label)
        shows(page, advice)
    look(page, "empty")


def approve_a_refund(page):
    post("/route", {"query": "Please refund order 81"})
    call("orders:refund", "k", order="81", note=MARKUP)
    go(page, "Approvals")
    shows(page, "<script>")
    look(page, "approvals")
    page.get_by_label("Note").fill("Seen the photo")
    page.get_by_role("button", name="Approve").click()
    shows(page, "Nothing waits")
    for _ in range(2):
        assert call("orders:refund", "k", order="81", note=MARKUP)["success"]


def ask_whether_it_was_refunded_twice(page):
    go(page, "Audit log")
    page.get_by_role("textbox", name="Argument").fill("order=81")
    page.keyboard.press("Enter")
    shows(page, "Found: 3, of which 1 succeeded, 0 failed, 0 in doubt, 2 did not run", "approved by admin", "replayed")
    look(page, "audit")
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    assert download.value.path().read_text(encoding="utf-8").count("orders:refund") >= 3
    page.get_by_role("row").filter(has_text="approved by").filter(has_not_text="then").get_by_role("link").click()
    shows(page, "Seen the photo", "Repairs", "Logs", MARKUP)
    page.get_by_label("Rating").select_option("good")
    page.get_by_role("button", name="Save feedback").click()
    expect(page.locator(".list .badge")).to_have_text("good")
    look(page, "invocation")
    post("/route", {"query": "Is everything in my cart in stock?"})
    call("cart:check:stock", user="u-2")
    page.get_by_role("link", name="chat-7").click()
    shows(page, "Please refund order 81", "step 2[1]")
    look(page, "conversation")
    page.get_by_role("link", name="cart:check:stock").click()
    shows(page, "Steps", "inventory:query:stock")
    look(page, "pipeline")
    page.get_by_role("button", name="Replay").click()
    shows(page, "No difference")
    look(page, "replay")


def try_a_skill(page):
    go(page, "Skills")
    shows(page, "unavailable", "<img src=x")
    look(page, "skills")
    page.get_by_role("link", name="broken").click()
    shows(page, "skill.yaml:2")
    page.go_back()
    page.get_by_role("link", name="inventory:query:stock").click()
    page.locator("[name='arg.sku']").fill("A-100")
    page.locator("[name='arg.store']").select_option("shanghai")
    page.get_by_role("button", name="Run").click()
    shows(page, '"quantity": 19', "parametersJsonSchema")
    look(page, "skill")
    go(page, "Routing")
    page.get_by_label("A user's request").fill("这个多少钱")
    page.keyboard.press("Enter")
    shows(page, "inventory:query:price", "trigger keyword")
    look(page, "routing")


def resolve_a_doubt(page):
    call("orders:ship", order=82)
    call("inventory:query:price", sku="A-100", quantity="many")
    post("/route", {"query": "Tell me a <i>joke</i>"})
    go(page, "Overview")
    shows(page, "Writes in doubt: 1", "quantity", "Tell me a <i>joke</i>", "date_utils")
    expect(page.locator(".chart rect").first).to_be_visible()
    look(page, "overview")
    page.get_by_role("link", name="Writes in doubt").click()
    look(page, "doubt")
    page.get_by_label("What you found").select_option("not_applied")
    page.get_by_label("How you checked").fill("No parcel left")
    page.get_by_role("button", name="Resolve").click()
    shows(page, "as not_applied by admin")
    page.get_by_role("button", name="Sign out").click()
    page.goto(URL + "/ui")
    shows(page, "Sign in")


with opened() as page:
    for task in (
        sign_in_and_find_nothing,
        approve_a_refund,
        ask_whether_it_was_refunded_twice,
        try_a_skill,
        resolve_a_doubt,
    ):
        task(page)
print(f"{len(seen)} pages are sound")
