"""The web page, in headless Chromium, against real servers with a tiny model."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

import pytest
from support.environment import unavailable
from support.serving import serving, user
from support.tiny import make_model

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
STORY = "the cat and the dog and the cat and the dog and the"
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>&amp;'
KEY = "open-sesame"
CODE = 'def f(x):\n    return "<b>" * x  # é😀'
MARKDOWN = f"""## A 😀 title

1. **bold** and `code`
2. [a link](https://example.com/a), ![a picture](https://example.com/b.png), [no link](javascript:alert(1))

```python
{CODE}
```

| left | right |
|---|--:|
| a | {"b" * 60} |

The end."""
STORED = json.loads((Path(__file__).parents[1] / "samples" / "page-v1.json").read_text())
PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}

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
    if (!path.endsWith("completions")) return fetch(path, options);
    const call = {path, body: JSON.parse(options.body), text: ""};
    call.isAlone = calls.every(each => each.text.endsWith("[DONE]\\n\\n"));
    calls.push(call);
    const body = JSON.stringify({...call.body, ...window.overrides});
    await window.gate;
    const response = await fetch(path, {...options, body});
    const decoder = new TextDecoder();
    const transform = (bytes, output) => {
      call.text += decoder.decode(bytes, {stream: true});
      output.enqueue(bytes);
      if (window.isCut) output.terminate();
    };
    return new Response(response.body.pipeThrough(new TransformStream({transform})), response);
  };
}"""
STREAM_MARKDOWN = """async source => {
  const {Markdown} = await import("./static/markdown.js");
  const setTimeout = window.setTimeout, due = [];
  const [streamed, whole] = [0, 1].map(() => document.createElement("div"));
  const [first, second] = [streamed, whole].map(element => new Markdown(element, () => {}));
  second.showPlain();
  window.setTimeout = work => due.push(work);
  for (const [step, text] of source.match(/.{1,9}/gsu).entries()) {
    for (const markdown of [first, second]) markdown.add({step, text, drafted: step % 2 === 1});
    await due.pop()?.();
  }
  window.setTimeout = setTimeout;
  await second.format();
  return streamed.querySelector("td") && streamed.innerHTML === whole.innerHTML;
}"""
FORMAT_TWICE = """async text => {
  const {Markdown} = await import("./static/markdown.js");
  const element = document.createElement("div"), markdown = new Markdown(element, () => {}), fetch = window.fetch;
  markdown.add({step: 0, text});
  await markdown.format();
  window.fetch = () => Promise.reject(new TypeError("Failed to fetch"));
  await markdown.format();
  window.fetch = fetch;
  return element.textContent;
}"""
LIMIT_STORAGE = """() => {
  const {setItem} = Storage.prototype, room = localStorage["outrider.v1.conversation"].length;
  Storage.prototype.setItem = function (name, text) {
    if (text.length > room) throw new DOMException("full", "QuotaExceededError");
    setItem.call(this, name, text);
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
    settings = json.loads((chat / "tokenizer_config.json").read_text())
    settings["chat_template"] += "{% if enable_thinking is false %}<think></think>{% endif %}"
    (chat / "tokenizer_config.json").write_text(json.dumps(settings))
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
        field = page.locator("#" + name.replace("_", "-"))
        field.set_checked(value) if isinstance(value, bool) else field.fill(str(value))
    page.click("#show-settings")


def send(page, message, **overrides):
    page.evaluate("overrides => { window.overrides = overrides }", overrides)
    page.fill("#prompt", message)
    page.press("#prompt", "Enter")


def ask(page, message, **overrides):
    send(page, message, **overrides)
    page.wait_for_selector("#send")
    return page.evaluate("calls.at(-1)")


def hold(page):
    """Keep the next request from the server until `release`, as a long prompt would."""
    page.evaluate("() => { window.gate = new Promise(resolve => { window.release = resolve }) }")


def release(page):
    page.evaluate("release()")
    page.wait_for_selector("#send")


def focused(page):
    return page.evaluate("document.activeElement.id")


def fits(page, selector, axis):
    return page.eval_on_selector(selector, f"element => element.scroll{axis} <= element.client{axis}")


def events_of(call):
    return [json.loads(event.removeprefix("data: ")) for event in call["text"].split("\n\n") if "{" in event]


def texts(page, selector=".reply .content"):
    return page.locator(selector).all_text_contents()


def content_from(server, body):
    return server.call(CHAT, body | {"stream": False, "speculate": False}).json["choices"][0]["message"]["content"]


def test_a_conversation_has_the_text_of_the_api(page, server):
    configure(page, temperature=0.8, max_tokens=24, system="Be brief.", markdown=False)
    first, second = ask(page, STORY)["body"], ask(page, "and then?")["body"]
    answers = [content_from(server, body) for body in (first, second)]
    assert all(answers) and texts(page) == answers
    assert (second["temperature"], second["max_tokens"]) == (0.8, 24)
    opening = [{"role": "system", "content": "Be brief."}, *user(STORY)]
    assert second["messages"] == [*opening, {"role": "assistant", "content": answers[0]}, *user("and then?")]
    assert page.inner_text("#model") == "m" and float(page.inner_text("#speed")) > 0

    page.click("#clear")
    assert texts(page) == [] and page.locator("#tree svg").count() == 0
    page.click("#clear")
    page.press("#undo", "Enter")
    assert texts(page) == answers and focused(page) == "prompt" and page.is_hidden("#undo")

    assert page.locator(".retry:visible").count() == 1
    page.click(".retry:visible")
    page.wait_for_selector("#send")
    again = page.evaluate("calls[2].body")
    assert again["seed"] != second["seed"] and again | {"seed": 0} == second | {"seed": 0}
    assert texts(page) == [answers[0], content_from(server, again)]

    page.click("#clear")
    third = ask(page, STORY)["body"]
    assert page.is_hidden("#undo")
    assert third["messages"] == opening and first["cache_salt"] == second["cache_salt"] != third["cache_salt"]


def test_runs_and_trees_match_the_trace(page):
    configure(page, markdown=False)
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

    page.focus("#next")
    for _ in range(len(trees) - step + 2):
        page.keyboard.press("Enter")
    assert page.inner_text("#step-title") == f"Step {len(trees)} of {len(trees)}" and focused(page) == "next"

    page.uncheck("#colour")
    assert page.eval_on_selector(".reply mark", colour) == page.eval_on_selector(".reply [data-step]", colour)


def check_tree(page, tree):
    nodes = page.eval_on_selector_all("#tree .node", READ_NODES)
    drawn = [node for node in nodes if node["kind"] != "own"]
    assert [node["parent"] for node in drawn] == tree["parents"]
    assert [index for index, node in enumerate(drawn) if node["kind"] == "accepted"] == tree["accepted"]
    for node, token in zip(drawn, tree["tokens"], strict=True):
        assert not token or json.loads(node["title"].rpartition(" ")[0]) == token
        assert node["label"].split() == [node["label"]]
        if token.isprintable() and 0 < len(token) <= 20:
            assert node["label"] == token.replace(" ", "·")
    if not page.locator("#tree .join").count():
        assert len({node["box"]["top"] for node in nodes if node["kind"] != "rejected"}) == 1
    frame = page.eval_on_selector("#tree", "tree => tree.getBoundingClientRect().toJSON()")
    for box in (node["box"] for node in nodes):
        assert frame["left"] < box["left"] < box["right"] < frame["right"] and box["height"] > 20
        assert frame["top"] < box["top"] < box["bottom"] < frame["bottom"]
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
    page.wait_for_selector("#thinking:checked")
    ask(page, MARKUP, cache_salt=f"say:<think>\nso {MARKUP}\n</think>\n\n`{MARKUP}` {MARKUP} é☃")
    page.wait_for_selector(".markdown code")
    assert page.is_hidden(".reply .reasoning .text")
    page.press(".reply summary", "Enter")
    assert page.is_visible(".reply .reasoning .text")
    page.click(".start-race")
    page.wait_for_selector(".race[data-state=finished]")
    assert texts(page, ".message") == [MARKUP]
    assert texts(page, ".reasoning:visible .text") == 3 * [f"so {MARKUP}"]
    assert texts(page, ".lane .content") == 2 * [f"`{MARKUP}` {MARKUP} é☃"]
    assert texts(page) == [f"{MARKUP} {MARKUP.removesuffix('amp;')} é☃"]
    assert page.locator("main img, main script, aside img").count() == 0 and page.evaluate("window.ran") is None

    page.uncheck("#thinking")
    ask(page, "again", max_tokens=1)
    switches = page.evaluate("[calls[0], calls.at(-1)].map(call => call.body.chat_template_kwargs)")
    assert switches == [{"enable_thinking": True}, {"enable_thinking": False}]


def test_markdown_is_formatted_coloured_and_copied(browser, server):
    with visiting(browser, server, refusals=[500], permissions=["clipboard-read", "clipboard-write"]) as page:
        sources = []
        page.on("request", lambda r: sources.append(r.post_data_json["text"]) if "page/markdown" in r.url else None)
        traces = [event["outrider"] for event in events_of(ask(page, MARKDOWN, cache_salt=f"say:{MARKDOWN}"))]
        page.wait_for_selector(".markdown > p:not(.unparsed):has-text('The end.')")
        assert sources[-1] == MARKDOWN and len(sources) < len(traces) / 4
        assert texts(page, ".markdown :is(h2, strong, li code, pre, th)") == [
            *("A 😀 title", "bold", "code", CODE + "\n", "left", "right")
        ]
        links = page.eval_on_selector_all(".markdown a", "links => links.map(a => [a.textContent, a.href, a.target])")
        assert links == [
            ["a link", "https://example.com/a", "_blank"],
            ["a picture", "https://example.com/b.png", "_blank"],
        ]
        assert "monospace" in page.eval_on_selector("pre code", "code => getComputedStyle(code).fontFamily")
        runs = page.eval_on_selector_all(".markdown [data-step]", READ_RUNS)
        for step, text, marked in runs:
            pieces = traces[step]["pieces"]
            assert text in "".join(piece["text"] for piece in pieces)
            assert marked in "".join(piece["text"] for piece in pieces if piece["drafted"])
        assert page.locator("pre mark").count()

        page.focus(".markdown a >> nth=1")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        page.wait_for_selector(".copy-code:text('Copied')")
        assert page.evaluate("navigator.clipboard.readText()") == CODE
        # A page on plain HTTP has no navigator.clipboard.
        page.evaluate("() => { window.board = navigator.clipboard; delete Navigator.prototype.clipboard }")
        page.press(".copy-answer", "Space")
        page.wait_for_selector(".copy-answer:text('Copied'):focus")
        assert page.evaluate("board.readText()") == MARKDOWN

        # Text that arrives a few letters at a time is parsed from its last blocks on, and comes to the same elements.
        sources.clear()
        assert page.evaluate(STREAM_MARKDOWN, MARKDOWN)
        assert any(not MARKDOWN.startswith(source) for source in sources)

        # With the server lost, what is drawn stays. With the text refused, it is plain.
        assert page.evaluate(FORMAT_TWICE, "**a**") == "a"
        page.route("**/page/markdown", lambda route: route.fulfill(status=500))
        ask(page, "again", cache_salt="say:**a**\n\nb")
        page.wait_for_selector("article:nth-child(2) .content > [data-step]")
        assert texts(page)[1] == "**a**\n\nb" and page.is_hidden("#error")


def test_the_markdown_route_has_the_key_check_and_limits(locked_base_server):
    call = locked_base_server.call
    assert call("/page/markdown", {"text": "a"}).json == {"blocks": [{"tag": "p", "children": [["a", 0]], "at": 0}]}
    assert call("/page/markdown", {"text": "a"}, {"Authorization": "Bearer other"}).status == 401
    assert call("/page/markdown", {"text": "a"}, {"Content-Type": "text/plain"}).status == 415
    for text in (None, 5, "a" * 200_001, ">" * 200):
        assert call("/page/markdown", {"text": text}).json["error"]["param"] == "text"


def test_a_reload_keeps_the_conversation_the_settings_and_typed_text(page, server):
    configure(page, temperature=0.5, system="Be brief.")
    page.uncheck("#thinking")
    first = ask(page, "a b a b", cache_salt="say:a **b** a b")["body"]
    page.wait_for_selector(".markdown strong")
    before = first_step_with_a_draft(page)
    send(page, "go on", cache_salt="slow", ignore_eos=True)
    page.wait_for_selector("article:nth-child(2) [data-step]", state="attached")
    page.fill("#prompt", "half a thought")
    page.reload()
    page.wait_for_selector(".markdown strong")
    assert texts(page, ".message") == ["a b a b", "go on"] and page.input_value("#prompt") == "half a thought"
    assert texts(page, ".foot .note")[1].endswith(("interrupted when the page closed", "failed"))
    assert first_step_with_a_draft(page) == before
    later = ask(page, "more", max_tokens=1)["body"]
    assert later["messages"][:3] == [*first["messages"], {"role": "assistant", "content": "a **b** a b"}]
    assert later | {"messages": [], "seed": 0} == first | {"messages": [], "seed": 0}

    # Where storage is nearly full, the steps go and the text stays.
    page.evaluate(LIMIT_STORAGE)
    ask(page, "last", max_tokens=1)
    assert page.is_hidden("#storage-note")
    stored = json.loads(page.evaluate("localStorage['outrider.v1.conversation']"))["turns"]
    assert [bool(turn["answer"]["steps"]) for turn in stored] == [False, False, False, True]
    assert stored[0]["answer"]["fragments"] == [["content", 0, "a **b** a b", False]]

    page.evaluate("() => { sessionStorage.clear(); localStorage['outrider.v1.conversation'] = '{\"turns\": [5]}' }")
    page.reload()
    page.wait_for_selector("#error:text('damaged')")
    assert page.is_visible("#welcome")
    server.wait_until_idle()


def first_step_with_a_draft(page):
    page.click(".reply mark")
    runs = page.eval_on_selector_all("article:first-child [data-step]", READ_RUNS)
    return runs, page.inner_html("#tree"), page.inner_text("dl")


def test_no_message_or_typed_text_is_lost(page):
    page.evaluate("() => { window.overrides = {max_tokens: 4} }")
    page.fill("#prompt", "typed")
    hold(page)
    page.click("#examples button")
    page.click("#stop")
    release(page)
    assert texts(page, ".message") == ["Why is the sky blue?"] and page.input_value("#prompt") == "typed"
    assert texts(page, ".foot .note") == ["No answer, stopped"]

    hold(page)
    page.dblclick("#send")
    page.click("#show-settings")
    page.press("#system", "Escape")
    assert page.is_hidden("#settings") and focused(page) == "show-settings"
    release(page)
    assert page.evaluate("calls[1].body.messages") == user("typed")
    assert texts(page, ".foot .note")[1] == "4 tokens, cut off at the token limit"

    page.click(".unanswered .retry")
    page.wait_for_selector("#send")
    assert texts(page, ".message") == ["typed", "Why is the sky blue?"] and not page.locator(".unanswered").count()

    before = texts(page, ".foot .note")
    hold(page)
    page.click(".retry:visible")
    page.keyboard.press("Escape")
    release(page)
    assert texts(page, ".foot .note") == before

    page.evaluate("window.isCut = true")
    ask(page, "crash", cache_salt="slow", ignore_eos=True, max_tokens=100)
    assert texts(page, ".foot .note")[2].endswith(", failed") and "closed" in page.inner_text("#error")


def test_stop_keeps_the_text_so_far_and_clear_drops_it(page, server):
    configure(page, max_tokens=900, markdown=False)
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


def test_a_phone_keeps_the_answer_in_view_and_can_close_the_steps(browser, server):
    with visiting(browser, server, color_scheme="dark", **PHONE) as page:
        ask(page, "x" * 200, max_tokens=24)
        page.tap(".start-race")
        page.wait_for_selector(".race[data-state=finished]")
        ask(page, "more", cache_salt=f"say:{MARKDOWN}")
        page.wait_for_selector(".markdown td")
        page.wait_for_function("() => transcript.scrollTop + transcript.clientHeight >= transcript.scrollHeight - 1")
        assert page.is_hidden("#tree") and page.is_visible("#speed")
        page.tap(".markdown [data-step] >> nth=-1")
        page.wait_for_selector("#tree svg")
        assert all(fits(page, selector, "Width") for selector in ("html", "main", "aside"))
        page.tap("#show-steps")
        assert page.is_hidden("#tree")


def test_a_stored_conversation_opens_and_its_wide_tree_is_whole(browser, server):
    stored = [{"name": name, "value": json.dumps(value)} for name, value in STORED.items()]
    state = {"origins": [{"origin": server.url, "localStorage": stored}]}
    tree = STORED["outrider.v1.conversation"]["turns"][0]["answer"]["steps"][1]["tree"]
    with visiting(browser, server, storage_state=state) as page:
        page.wait_for_selector(".markdown strong")
        assert texts(page) == ["Count: one two three four five six seven eight nine ten eleven twelve."]
        assert texts(page, ".reasoning .text") == ["Easy"] and page.input_value("#prompt") == "And back?"
        assert page.input_value("#system") == "Be brief." and not page.is_checked("#thinking")
        check_tree(page, tree)
        num_joins = page.locator("#tree .join").count()
        assert num_joins and fits(page, "aside", "Height")
        signs = {sign for label in texts(page, ".node text") for sign in label if not sign.isascii()}
        assert signs == set("·↵→∅…") and signs <= set(texts(page, "#legend kbd"))

        page.set_viewport_size(PHONE["viewport"])
        page.click("#show-steps")
        page.wait_for_selector(f"#tree .join >> nth={num_joins}")
        check_tree(page, tree)
        page.keyboard.press("Escape")
        assert page.is_hidden("#tree") and focused(page) == "show-steps"

        other = page.context.new_page()
        other.goto(server.url)
        other.click("#clear")
        assert "twelve" not in other.evaluate("JSON.stringify([localStorage, sessionStorage])")
        page.reload()
        page.wait_for_selector(".markdown strong")


def test_a_key_is_asked_for_and_a_base_model_continues_the_text(browser, locked_base_server):
    with visiting(browser, locked_base_server, refusals=[400, 401]) as page:
        page.fill("#key", "wrong")
        page.press("#key", "Enter")
        page.wait_for_selector("#error:text('refused')")
        page.fill("#key", KEY)
        page.press("#key", "Enter")
        page.wait_for_selector("#base-note")
        page.reload()
        page.wait_for_selector("#base-note")
        assert page.is_hidden("#key") and page.is_hidden("#thinking")
        assert KEY not in page.evaluate("JSON.stringify(localStorage) + document.cookie")

        configure(page, max_tokens=12)
        call = ask(page, STORY)
        assert "/" + call["path"] == TEXT and call["body"]["prompt"] == STORY
        text = locked_base_server.call(TEXT, call["body"] | {"stream": False}).json["choices"][0]["text"]
        assert texts(page) == [text] and page.is_visible("#base-note") and page.is_hidden("#error")
        assert ask(page, "more")["body"]["prompt"] == f"{STORY}{text}\n\nmore"
