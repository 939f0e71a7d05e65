"""Usage: browse.py CHROMIUM KEY PORT... It serves the bundled `page.js` on each port, and prints what each page got."""

import json
import os
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from playwright.sync_api import sync_playwright

CHROMIUM, KEY, *PORTS = sys.argv[1:]
URL = os.environ["SKILLGATE_URL"] + "/mcp"

with sync_playwright() as playwright:
    tab = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
    seen = []
    for port in PORTS:
        server = ThreadingHTTPServer(("127.0.0.1", int(port)), SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        tab.goto(f"http://127.0.0.1:{port}/")
        tab.add_script_tag(url="page.js")
        seen.append([tab.evaluate("it => page.call(it)", [URL, KEY, mode]) for mode in ("legacy", "auto")])
print(json.dumps(seen))
