"""Uploads, looks at and downloads files in Chromium. The last argument names the scenario."""

import json
import struct
import urllib.parse
import urllib.request
import zlib
from typing import Any

from browser import AGENT, MORE_ARGUMENTS, URL, call, get, look, opened, post, press, shows, sign_in
from playwright.sync_api import FilePayload, Page

ODD_NAME = '"><img src=x id=injected> \u202efdp.html'
SCRIPT = b"<script>document.title = 'injected'</script>"
SVG = b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9">' + SCRIPT + b"</svg>"


def png(width: int, height: int) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    row = b"\0" + b"".join(bytes([68, 75 + 160 * x // width, 214]) for x in range(width))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(row * height)) + chunk(b"IEND", b"")


def chosen(name: str, media_type: str, content: bytes) -> FilePayload:
    return {"name": name, "mimeType": media_type, "buffer": content}


def upload(name: str, media_type: str, content: bytes) -> Any:
    headers = {"Authorization": f"Bearer {AGENT}", "Content-Type": media_type}
    request = urllib.request.Request(f"{URL}/files?name={urllib.parse.quote(name)}", content, headers)
    return json.load(urllib.request.urlopen(request))


def image_widths(page: Page) -> list[int]:
    """The width of each image as it was decoded, which is 0 for one that the browser would not draw."""
    decode = "it => (it.loading = 'eager', it.decode().then(() => it.naturalWidth, () => 0))"
    return list(page.locator(".files img").evaluate_all(f"all => Promise.all(all.map({decode}))"))


def downloaded(page: Page, name: str) -> bytes:
    with page.expect_download() as download:
        page.locator(".files a").filter(has_text=name).click()
    assert "injected" not in page.title()
    return download.value.path().read_bytes()


def try_it(page: Page) -> None:
    page.goto(URL + "/ui/skills/keep")
    look(page, "file-form")
    page.locator("[name='file.scan']").set_input_files(chosen("scan.png", "image/png", png(900, 500)))
    pages = [chosen(ODD_NAME, "text/html", SCRIPT), chosen("big.bin", "application/zip", bytes(range(256)) * 20_000)]
    page.locator("[name='file.pages']").set_input_files(pages)
    page.locator("[name='file.secret']").set_input_files(chosen("passport.txt", "text/plain", b"1"))
    press(page, "Validate only")
    shows(page, "Valid, as the skill would get it", "<img src=x", "\\u202efdp.html", "4.9 MiB")
    # The files need not be chosen again.
    press(page, "Run for real")
    page.reload()
    shows(page, "did not run again")
    assert image_widths(page) == [900] and "passport" not in page.content()
    assert [downloaded(page, name) for name in ("fdp.html", "big.bin")] == [it["buffer"] for it in pages]
    look(page, "file-answer")
    [record] = get("/audit?executed=true")["items"]
    assert (sorted(record["arguments"]), len(record["arguments"]["pages"])) == (["pages", "scan", "secret"], 2)

    page.locator("[name='file.scan']").set_input_files(chosen("huge.bin", "application/zip", bytes(20 << 20)))
    press(page, "Validate only")
    shows(page, "limits.file")


def see_what_a_call_made(page: Page) -> None:
    given = {"in.png": png(640, 360), "in.svg": SVG}
    files = [{"name": name, "id": upload(name, "application/octet-stream", it)["id"]} for name, it in given.items()]
    files.append({"name": "fake.png", "id": upload("fake.png", "image/png", SVG)["id"]})
    code = "for n in $(seq 10 23); do cp in.png chart-$n.png; done; cp in.svg drawing.svg"
    reply = call_script(code, files)
    page.goto(URL + "/ui/invocations/" + reply["meta"]["invocation_id"])
    assert image_widths(page) == [640] * 12 + [0, 640]
    assert downloaded(page, "chart-23.png") == given["in.png"]
    assert downloaded(page, "drawing.svg") == downloaded(page, "fake.png") == SVG
    look(page, "file-invocation")


def call_script(code: str, files: object) -> Any:
    arguments = {"skill": "guide", "script": "scripts/sh.sh", "args": [code], "files": files}
    return post("/invoke", {"skill": "skillgate_run_script", "arguments": arguments})


def approve(page: Page) -> None:
    scan, odd = upload("scan.png", "image/png", png(300, 200)), upload(ODD_NAME, "text/html", SCRIPT)
    call("sign", scan=scan["id"], pages=[odd["id"]])
    page.goto(URL + "/ui/approvals")
    shows(page, scan["sha256"], odd["sha256"], "\\u202efdp.html", "text/html", "44 B")
    assert image_widths(page) == [] and downloaded(page, "fdp.html") == SCRIPT
    look(page, "file-approvals")
    page.goto(URL + "/ui/approvals/" + get("/approvals")["items"][0]["id"])
    assert image_widths(page) == [300]
    look(page, "file-approval")


with opened(expected_statuses=(413,)) as page:
    sign_in(page)
    globals()[MORE_ARGUMENTS[0]](page)
print("done")
