"""Uses the console in Chromium as an operator would. With SCREENSHOTS set to a directory, it also saves each page."""

import json
import os
import sys
import urllib.error
import urllib.request

from playwright.sync_api import expect, sync_playwright

CHROMIUM, URL, ADMIN, AGENT = sys.argv[1:]
MARKUP = '"></textarea><img src=x id=injected><script>document.title = "injected"</script>'
LOOKS = {"light": (1280, "light"), "dark": (1280, "dark"), "phone": (375, "light")}
complaints, seen = [], []


def post(path, body, **headers):
    headers = {"Authorization": f"Bearer {AGENT}", "X-Conversation-Id": "chat-7", **headers}
    try:
        return json.load(urllib.request.urlopen(urllib.request.Request(URL + path, json.dumps(body).encode(), headers)))
    except urllib.error.HTTPError as refusal:
        return json.load(refusal)


def call(skill, key=None, **arguments):
    return post("/invoke", {"skill": skill, "arguments": arguments, "idempotency_key": key})


def look(page, name):
    """Markup stayed text, every control has a name, and nothing is wider than the window."""
    assert page.locator("#injected, script").count() == 0, name
    controls = page.locator("input:not([type=hidden]), select, textarea")
    assert controls.evaluate_all("all => all.every(it => it.labels.length || it.ariaLabel)"), name
    for style, (width, scheme) in reversed(LOOKS.items()):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, (name, style)
        if directory := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{directory}/{name}-{style}.png", full_page=True)
    seen.append(name)


def go(page, label):
    page.get_by_role("navigation", name="Console").get_by_role("link", name=label).click()


def shows(page, *texts):
    for text in texts:
        expect(page.locator("main")).to_contain_text(text)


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
    shows(page, "Found: 3, of which 1 ran", "approved by admin", "replayed")
    look(page, "audit")
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    assert download.value.path().read_text(encoding="utf-8").count("orders:refund") >= 3
    page.get_by_role("row").filter(has_text="approved by").get_by_role("link").click()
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
    post("/route", {"query": "Tell me a <mark>joke</mark>"})
    go(page, "Overview")
    shows(page, "Writes in doubt: 1", "quantity", "Tell me a <mark>joke</mark>", "date_utils")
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


with sync_playwright() as playwright:
    flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    page = playwright.chromium.launch(executable_path=CHROMIUM, args=flags).new_page()
    page.set_default_timeout(30_000)
    expect.set_options(timeout=30_000)
    # A breach of the content security policy is reported here.
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: request.url.startswith(URL) or complaints.append(request.url))
    for task in (
        sign_in_and_find_nothing,
        approve_a_refund,
        ask_whether_it_was_refunded_twice,
        try_a_skill,
        resolve_a_doubt,
    ):
        task(page)
assert not [complaint for complaint in complaints if "[DOM]" not in complaint], complaints
print(f"{len(seen)} pages are sound")
