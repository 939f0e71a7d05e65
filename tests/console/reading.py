"""What an approver sees of calls that try to mislead, measured where Chromium draws each character."""

from browser import LOOKS, URL, get, look, opened, post, shows, sign_in
from playwright.sync_api import Page

LONG = "Thank you for your order. " * 800 + "THE END"
CALLS: dict[str, dict[str, object]] = {
    "long-value": {"memo": LONG, "amount": 98765},
    "long-name": {"n" * 5000: 1, "amount": 98765},
    "nested": {"payment": {"lines": [{"sku": n} for n in range(900)], "memo": LONG, "amount": 98765}},
    "override": {"memo": "gift\u202e", "amount": "\u202e98765"},
    "right-to-left": {"שם": "שלום עולם", "to": "א 111 222 ب ١٢ ٣٤", "amount": "א 98765 - 12"},
    "invisible": {
        "to": "ac\u200bct\U000e0041\u00a0\u3164",
        "amount\u2060": 1,
        "a": "x" + "\u0301" * 99,
        "amount": 98765,
    },
    "odd-names": {"": [], "a.b": {}, "a": {"b": None}, "x\namount": 1, "<b id=injected>": "1", "amount": 98765},
    "many": {**{f"field_{n}": n for n in range(120)}, "amount": 98765},
}
UNSEEN = "\u202e\u200b\U000e0041\u00a0\u3164\u2060"

# The place of each character of the first occurrence of a text, and whether it is the topmost thing drawn there.
PLACES = """text => {
  const walker = document.createTreeWalker(document.querySelector('main'), NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode, start = node.data.indexOf(text);
    if (start < 0) continue;
    return [...text].map((_, offset) => {
      const range = new Range();
      range.setStart(node, start + offset);
      range.setEnd(node, start + offset + 1);
      const {x, y, width, height} = range.getBoundingClientRect();
      return {x, y, seen: document.elementFromPoint(x + width / 2, y + height / 2) === node.parentElement};
    });
  }
}"""


def reads_in_order(page: Page, text: str) -> bool:
    places = page.evaluate(PLACES, text)
    in_order = all(b["x"] > a["x"] or b["y"] > a["y"] + 8 for a, b in zip(places, places[1:]))
    return in_order and all(place["seen"] for place in places)


with opened() as page:
    sign_in(page)
    faults = []
    for name, arguments in CALLS.items():
        reason = "\u202eplease " + "approve this " * 150
        post("/invoke", {"skill": "refund", "arguments": arguments, "reason": reason})
        page.goto(URL + "/ui/approvals")
        for style, (width, _) in LOOKS.items():
            # A long list of arguments may need a taller window, but never a box that scrolls inside the page.
            page.set_viewport_size({"width": width, "height": 9000 if name == "many" else 700})
            texts = ["98765 - 12", "111 222", "١٢ ٣٤"] if name == "right-to-left" else ["98765"]
            faults += [(name, style, text) for text in texts if not reads_in_order(page, text)]
        faults += [(name, hex(ord(it))) for it in UNSEEN if it in page.locator("main").inner_text()]
        if name == "right-to-left":
            first, *_, last = page.evaluate(PLACES, "שלום עולם")
            assert first["x"] > last["x"], "Hebrew words must still read from the right"
        look(page, f"approval-{name}")
        with page.expect_navigation():
            page.get_by_role("button", name="Deny").click()
    assert not faults, faults

    page.set_viewport_size({"width": 375, "height": 20_000})
    page.goto(URL + "/ui/approvals/" + get("/approvals")["items"][-1]["id"])
    shows(page, LONG)
    assert reads_in_order(page, "THE END")
print("done")
