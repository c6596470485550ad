"""Retake docs/page.png from a running server, with Playwright and the Chromium on PATH.

python scripts/screenshot_page.py http://127.0.0.1:8000
"""

import argparse
import shutil
import sys
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

PICTURE = Path(__file__).parents[1] / "docs" / "page.png"
PROMPT = "What is the difference between a list and a tuple in Python?"
MOST_BYTES = 250_000
PATIENCE_MS = 300_000

# Of the trees that fit without wrapping, this picks one with a long accepted path and many branches.
CHOOSE_STEP = """() => {
  const tree = document.querySelector("#tree");
  const score = (run) => {
    run.click();
    if (tree.querySelector(".join") || inspector.scrollHeight > inspector.clientHeight) return -1;
    return tree.querySelectorAll(".node.accepted").length * tree.querySelectorAll(".node.rejected").length;
  };
  const runs = [...document.querySelectorAll(".reply [data-step]")];
  const scores = runs.map(score);
  runs[scores.indexOf(Math.max(...scores))]?.click();
}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--output", type=Path, default=PICTURE)
    options = parser.parse_args()
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        sys.exit("chromium is not on PATH; install it")

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        scheme = "dark" if options.dark else "light"
        page = browser.new_page(viewport={"width": 1280, "height": 720}, color_scheme=scheme)
        page.set_default_timeout(PATIENCE_MS)
        page.goto(options.url)
        stage(page, options.prompt, options.max_tokens)
        picture = page.screenshot()
        result = page.inner_text(".result p").replace("\n", ". ")
    if len(picture) > MOST_BYTES:
        sys.exit(f"the picture takes {len(picture):,} bytes, over {MOST_BYTES:,}; lower --max-tokens")
    options.output.write_bytes(picture)
    print(f"{options.output}: {len(picture):,} bytes. {result}")


def stage(page: Page, prompt: str, max_tokens: int) -> None:
    page.click("#show-settings")
    page.fill("#max-tokens", str(max_tokens))
    page.click("#show-settings")
    page.fill("#prompt", prompt)
    page.click("#send")
    wait_for(page, ".start-race:visible")
    page.click(".start-race")
    wait_for(page, ".race[data-state=finished]")
    hidden = page.evaluate("transcript.scrollHeight - transcript.clientHeight")
    page.set_viewport_size({"width": 1280, "height": 720 + hidden})
    page.evaluate(CHOOSE_STEP)
    page.mouse.move(0, 0)


def wait_for(page: Page, selector: str) -> None:
    page.wait_for_selector(f"{selector}, #error:visible, #key:visible")
    if page.is_visible("#key"):
        sys.exit("the server needs an API key; start it without one")
    if page.is_visible("#error"):
        sys.exit(page.inner_text("#error"))


if __name__ == "__main__":
    main()
