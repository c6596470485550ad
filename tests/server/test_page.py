"""The web page, in headless Chromium, against real servers with a tiny model."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise

import pytest
from support.environment import unavailable
from support.serving import serving, user
from support.tiny import make_model

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
STORY = "the cat and the dog and the cat and the dog and the"
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>&amp;'
KEY = "open-sesame"

# Chromium logs each failed request, and the page cannot keep it from doing so.
REFUSAL = "Failed to load resource: the server responded with a status of %d"
READ_RUNS = """runs => runs.map(run => [
  Number(run.dataset.step), run.textContent, [...run.querySelectorAll("mark")].map(mark => mark.textContent).join("")
])"""
READ_NODES = """nodes => nodes.map(node => ({
  kind: node.classList[1], parent: Number(node.dataset.parent), title: node.querySelector("title").textContent,
  label: node.querySelector("text").textContent, box: node.querySelector("rect").getBoundingClientRect().toJSON(),
}))"""
# Keeps each stream as the page read it: drafts depend on earlier requests, so asking again would give other trees.
RECORD = """{
  const fetch = window.fetch;
  window.calls = [];
  window.fetch = async (path, options) => {
    if (!options.body) return fetch(path, options);
    const call = {path, body: JSON.parse(options.body), text: ""};
    call.isAlone = calls.every(each => each.text.endsWith("[DONE]\\n\\n"));
    calls.push(call);
    const body = JSON.stringify({...call.body, ...window.overrides});
    const response = await fetch(path, {...options, body});
    const decoder = new TextDecoder();
    const transform = (bytes, output) => {
      call.text += decoder.decode(bytes, {stream: true});
      output.enqueue(bytes);
    };
    return new Response(response.body.pipeThrough(new TransformStream({transform})), response);
  };
}"""
# With a truly random seed, an answer would now and then end at its first token.
COUNT_FOR_RANDOM = "{ let count = 0; crypto.getRandomValues = (array) => array.map(() => (count += 2)); }"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        unavailable("needs playwright")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("needs chromium on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture(scope="module")
def servers(browser, tmp_path_factory):
    """Both start at once, since starting is the slowest part."""
    chat, base = (make_model(tmp_path_factory.mktemp(name), max_position_embeddings=1024) for name in ("chat", "base"))
    settings = json.loads((base / "tokenizer_config.json").read_text())
    del settings["chat_template"]
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    tree = "[(0,), (1,), (2,), (0, 0), (0, 1), (1, 0), (0, 0, 0)]"
    starts = [
        serving(chat, chat, "--drafter", "suffix", "--speculative-token-tree", tree, "--reasoning-parser", "qwen3"),
        serving(base, base, "--drafter", "none", key=KEY),
    ]
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        yield list(pool.map(stack.enter_context, starts))


@pytest.fixture
def server(servers):
    return servers[0]


@pytest.fixture
def locked_base_server(servers):
    return servers[1]


@contextmanager
def visiting(browser, server, refusals=(), **options):
    """Any visit fails on an error in the console, or on a request to another origin."""
    with browser.new_context(**options) as context:
        page, errors, urls = context.new_page(), [], []
        page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
        page.on("pageerror", lambda error: errors.append(str(error)))
        context.on("request", lambda request: urls.append(request.url))
        page.add_init_script(RECORD + COUNT_FOR_RANDOM)
        page.goto(server.url)
        yield page
        assert [error for error in errors if not error.startswith(tuple(REFUSAL % code for code in refusals))] == []
        assert urls and all(url.startswith(server.url + "/") for url in urls)


@pytest.fixture
def page(browser, server):
    with visiting(browser, server) as page:
        yield page


def configure(page, **values):
    page.click("#show-settings")
    for name, value in values.items():
        page.fill("#" + name.replace("_", "-"), str(value))
    page.click("#show-settings")


def send(page, message, **overrides):
    page.evaluate("overrides => { window.overrides = overrides }", overrides)
    page.fill("#prompt", message)
    page.press("#prompt", "Enter")


def ask(page, message, **overrides):
    send(page, message, **overrides)
    page.wait_for_selector("#send")
    return page.evaluate("calls.at(-1)")


def events_of(call):
    return [json.loads(event.removeprefix("data: ")) for event in call["text"].split("\n\n")[:-2]]


def texts(page, selector=".reply .content"):
    return page.locator(selector).all_text_contents()


def content_from(server, body):
    return server.call(CHAT, body | {"stream": False, "speculate": False}).json["choices"][0]["message"]["content"]


def test_a_conversation_has_the_text_of_the_api(page, server):
    configure(page, temperature=0.8, max_tokens=24, system="Be brief.")
    first, second = ask(page, STORY)["body"], ask(page, "and then?")["body"]
    answers = [content_from(server, body) for body in (first, second)]
    assert all(answers) and texts(page) == answers
    assert (second["temperature"], second["max_tokens"]) == (0.8, 24)
    opening = [{"role": "system", "content": "Be brief."}, *user(STORY)]
    assert second["messages"] == [*opening, {"role": "assistant", "content": answers[0]}, *user("and then?")]
    assert page.inner_text("#model") == "m" and float(page.inner_text("#speed")) > 0

    page.click("#clear")
    assert texts(page) == [] and page.locator("#tree svg").count() == 0
    third = ask(page, STORY)["body"]
    assert third["messages"] == opening and first["cache_salt"] == second["cache_salt"] != third["cache_salt"]


def test_runs_and_trees_match_the_trace(page):
    events = events_of(ask(page, "a b a c a d a b", cache_salt="say:a b a c a d a b\na c a d a b"))
    traces = [event["outrider"] for event in events]
    runs = page.eval_on_selector_all(".reply [data-step]", READ_RUNS)
    assert [step for step, _, _ in runs] == [step for step, trace in enumerate(traces) if trace["pieces"]]
    for step, text, marked in runs:
        pieces = traces[step]["pieces"]
        assert text == "".join(piece["text"] for piece in pieces)
        assert marked.lstrip(" ") == "".join(piece["text"] for piece in pieces if piece["drafted"]).lstrip(" ")
    colour = "element => getComputedStyle(element).backgroundColor"
    assert page.eval_on_selector(".reply mark", colour) != page.eval_on_selector(".reply [data-step]", colour)
    num_tokens = sum(len(event["choices"][0]["token_ids"]) for event in events)
    assert float(page.inner_text("#per-step")) == pytest.approx((num_tokens - 1) / (len(events) - 1), abs=0.006)

    page.click(".reply [data-step='0']")
    assert page.inner_text("#step-title") == "First token"
    trees = [trace["steps"][0] for trace in traces[1:]]
    assert any(len(set(tree["parents"])) < len(tree["parents"]) for tree in trees), "no tree branches"
    for step, tree in enumerate(trees, 1):
        page.keyboard.press("ArrowRight")
        assert page.inner_text("#step-title") == f"Step {step} of {len(trees)}"
        check_tree(page, tree)

    step = max(step for step, _, marked in runs if marked)
    page.click(f".reply [data-step='{step}'] mark")
    check_tree(page, trees[step - 1])
    assert page.get_attribute(".reply .chosen", "data-step") == str(step)
    page.click("#previous")
    check_tree(page, trees[step - 2])


def check_tree(page, tree):
    nodes = page.eval_on_selector_all("#tree .node", READ_NODES)
    drawn = [node for node in nodes if node["kind"] != "own"]
    assert [node["parent"] for node in drawn] == tree["parents"]
    assert [index for index, node in enumerate(drawn) if node["kind"] == "accepted"] == tree["accepted"]
    for node, token in zip(drawn, tree["tokens"], strict=True):
        assert json.loads(node["title"].rpartition(" ")[0]) == token
        assert node["label"].split() == [node["label"]]
        if token.isprintable():
            assert node["label"] == token.replace(" ", "·")
    assert len({node["box"]["top"] for node in nodes if node["kind"] != "rejected"}) == 1
    boxes = sorted((node["box"]["top"], node["box"]["left"], node["box"]["right"]) for node in nodes)
    assert all(a[0] < b[0] or a[2] < b[1] for a, b in pairwise(boxes))


def test_the_race_is_fair(page, server):
    configure(page, temperature=0.8, max_tokens=32)
    ask(page, STORY)
    page.click(".start-race")
    page.wait_for_selector(".race[data-state=finished]")
    chat, on, off = calls = page.evaluate("calls")
    assert all(call["isAlone"] for call in calls)
    assert len({call["body"].pop("cache_salt") for call in calls}) == 3
    assert on["body"] == chat["body"] | {"speculate": True} and off["body"] == chat["body"] | {"speculate": False}
    assert texts(page, ".lane .content") == 2 * [content_from(server, chat["body"])]
    assert page.inner_text(".verdict") == "The texts are identical." and texts(page, ".lane.off mark") == []
    speeds = [events_of(call)[-1]["metrics"]["tokens_per_second"] for call in (on, off)]
    assert [float(text.split()[0]) for text in texts(page, ".lane .speed")] == pytest.approx(speeds, abs=0.06)
    assert float(page.inner_text(".ratio").split("×")[0]) == pytest.approx(speeds[0] / speeds[1], abs=0.006)

    page.evaluate("() => { window.overrides = {get seed() { return calls.length }} }")
    page.click(".start-race")
    page.wait_for_selector(".race[data-state=finished]")
    assert page.inner_text(".verdict") == "The texts differ."


def test_markup_stays_text_and_reasoning_stands_apart(page):
    ask(page, MARKUP, cache_salt=f"say:<think>\nso {MARKUP}\n</think>\n\n{MARKUP} é☃")
    page.click(".start-race")
    page.wait_for_selector(".race[data-state=finished]")
    assert texts(page, ".message") == [MARKUP]
    assert texts(page, ".reasoning:visible .text") == 3 * [f"so {MARKUP}"]
    assert texts(page, ".content") == 3 * [f"{MARKUP} é☃"]
    assert page.locator("main img, main script, aside img").count() == 0 and page.evaluate("window.ran") is None


def test_stop_keeps_the_text_so_far_and_clear_drops_it(page, server):
    configure(page, max_tokens=900)
    send(page, STORY, cache_salt="slow", ignore_eos=True)
    page.wait_for_selector("#speed:text-matches('[0-9]')")
    page.click("#stop")
    page.wait_for_selector(".foot :text('stopped')")
    server.wait_until_idle()
    [text] = texts(page)
    assert text and page.is_hidden("#error")

    send(page, "go on", cache_salt="slow", ignore_eos=True)
    page.wait_for_selector("article:nth-child(2) [data-step]", state="attached")
    assert page.evaluate("calls[1].body.messages[1].content") == text
    page.click("#clear")
    page.wait_for_selector("#send")
    server.wait_until_idle()
    assert texts(page) == [] and page.is_hidden("#error") and page.inner_text("#speed") == "–"


def test_an_error_is_shown_and_the_message_given_back(browser, server):
    with visiting(browser, server, refusals=[404]) as page:
        call = ask(page, STORY, model=MARKUP)
        assert texts(page, "#error") == [json.loads(call["text"])["error"]["message"]] and "<img" in call["text"]
        assert page.input_value("#prompt") == STORY and texts(page) == []

        configure(page, max_tokens=0)
        page.click("#send")
        assert page.is_visible("#max-tokens") and page.evaluate("calls.length") == 1


def test_a_phone_needs_no_sideways_scrolling(browser, server):
    with visiting(browser, server, viewport={"width": 360, "height": 640}, color_scheme="dark") as page:
        ask(page, "x" * 200, max_tokens=24)
        page.click(".start-race")
        page.wait_for_selector(".race[data-state=finished]")
        for selector in ("html", "main", "aside"):
            assert page.eval_on_selector(selector, "element => element.scrollWidth <= element.clientWidth")


def test_a_key_is_asked_for_and_a_base_model_continues_the_text(browser, locked_base_server):
    with visiting(browser, locked_base_server, refusals=[400, 401]) as page:
        page.fill("#key", "wrong")
        page.press("#key", "Enter")
        page.wait_for_selector("#error:text('refused')")
        page.fill("#key", KEY)
        page.press("#key", "Enter")
        page.wait_for_selector("#key", state="hidden")

        configure(page, max_tokens=12)
        call = ask(page, STORY)
        assert "/" + call["path"] == TEXT and call["body"]["prompt"] == STORY
        text = locked_base_server.call(TEXT, call["body"] | {"stream": False}).json["choices"][0]["text"]
        assert texts(page) == [text] and page.is_visible("#base-note") and page.is_hidden("#error")
        assert ask(page, "more")["body"]["prompt"] == f"{STORY}{text}\n\nmore"
