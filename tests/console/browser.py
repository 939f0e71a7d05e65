"""What the browser tests share. With SCREENSHOTS set to a directory, `look` also saves each page."""

import json
import os
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from playwright.sync_api import Page, expect, sync_playwright

CHROMIUM, URL, ADMIN, AGENT, *MORE_ARGUMENTS = sys.argv[1:]
LOOKS = {"light": (1280, "light"), "dark": (1280, "dark"), "phone": (375, "light")}
seen: list[str] = []


def get(path: str) -> Any:
    request = urllib.request.Request(URL + path, headers={"Authorization": f"Bearer {ADMIN}"})
    return json.load(urllib.request.urlopen(request))


def post(path: str, body: object) -> Any:
    headers = {"Authorization": f"Bearer {AGENT}", "X-Conversation-Id": "chat-7"}
    try:
        return json.load(urllib.request.urlopen(urllib.request.Request(URL + path, json.dumps(body).encode(), headers)))
    except urllib.error.HTTPError as refusal:
        return json.load(refusal)


def call(skill: str, key: str | None = None, **arguments: object) -> Any:
    return post("/invoke", {"skill": skill, "arguments": arguments, "idempotency_key": key})


def look(page: Page, name: str) -> None:
    """Markup stayed text, every control has a name, and nothing is wider than the window."""
    assert page.locator("#injected, script").count() == 0, name
    controls = page.locator("input:not([type=hidden]), select, textarea")
    assert controls.evaluate_all("all => all.every(it => it.labels.length || it.ariaLabel)"), name
    for style, (width, scheme) in reversed(LOOKS.items()):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, (name, style)
        if directory := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{directory}/{name}-{style}.png", full_page=True, animations="disabled")
    seen.append(name)


def go(page: Page, label: str) -> None:
    page.get_by_role("navigation", name="Console").get_by_role("link", name=label).click()


def press(page: Page, name: str) -> None:
    with page.expect_navigation():
        page.get_by_role("button", name=name).first.click()


def shows(page: Page, *texts: str) -> None:
    for text in texts:
        expect(page.locator("main")).to_contain_text(text)


def sign_in(page: Page) -> None:
    page.goto(URL + "/ui/login")
    page.get_by_label("API key").fill(ADMIN)
    page.keyboard.press("Enter")
    page.wait_for_url(URL + "/ui")


@contextmanager
def opened(back_forward_cache: bool = False, expected_statuses: tuple[int, ...] = ()) -> Iterator[Page]:
    """A page that may ask nothing of any other host, and may cause no complaint from the browser."""
    complaints: list[str] = []
    with sync_playwright() as playwright:
        flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        # Playwright turns off the cache in which people's browsers keep whole pages, with what was typed in them.
        ignored = ["--disable-back-forward-cache"] if back_forward_cache else []
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags, ignore_default_args=ignored)
        page = browser.new_context().new_page()
        page.set_default_timeout(30_000)
        expect.set_options(timeout=30_000)
        # A breach of the content security policy is reported here.
        page.on("console", lambda message: complaints.append(message.text))
        page.on("request", lambda request: request.url.startswith(URL) or complaints.append(request.url))
        yield page
    harmless = ["[DOM]", *(f"responded with a status of {status}" for status in expected_statuses)]
    assert not [complaint for complaint in complaints if not any(it in complaint for it in harmless)], complaints
