"""Takes the tutorial's steps in the console, once its agent has refunded the order."""

from browser import URL, go, look, opened, press, shows

with opened() as page:
    page.goto(URL + "/ui")
    go(page, "Audit log")
    page.get_by_label("Argument", exact=True).fill("order=81")
    press(page, "Search")
    refunds = page.get_by_role("row").filter(has_text="orders:refund")
    assert refunds.count() == 2, refunds.all_inner_texts()
    assert refunds.filter(has_text="confirmation_required").count() == 1
    look(page, "tutorial")
    refunds.filter(has_text="success").get_by_role("link").first.click()
    shows(page, "Refunded 349.00 euros.", "paying 349.00 for order 81", "The photo shows the damage.")
    page.get_by_role("link", name="chat-1").click()
    shows(page, "orders:lookup", "orders:refund")
print("done")
