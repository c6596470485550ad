"""Where images may come from. The remote host is a mock on loopback."""

import base64
import io
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image
from support.serving import serving, user
from support.tiny_vision import make_vision_model

from outrider.server import media
from outrider.server.api_errors import ApiError
from outrider.server.protocol import Message

pytestmark = pytest.mark.slow


def png(colour):
    Image.new("RGB", (40, 30), colour).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def data_url(colour):
    return "data:image/png;base64," + base64.b64encode(png(colour)).decode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        target = self.path.partition("?to=")[2] or ("/loop" if self.path == "/loop" else None)
        self.send_response(302 if target else 404 if self.path == "/missing" else 200)
        if target:
            self.send_header("Location", target)
        self.end_headers()
        with suppress(OSError):
            while self.path == "/trickle":
                self.wfile.write(b"x")
                time.sleep(0.01)
            self.wfile.write(bytes(100_000) if self.path == "/large" else png("red"))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    """A listed host and an unlisted one."""
    mocks = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for mock in mocks:
        mock.seen, mock.name = [], f"127.0.0.1:{mock.server_port}"
        threading.Thread(target=mock.serve_forever, args=(0.05,), daemon=True).start()
    yield mocks
    for mock in mocks:
        mock.shutdown()
        mock.server_close()


def load(part, allowed=(), role="user"):
    conversation = media.SafeMessages([Message(role=role, content=[part])])
    conversation.fetch_images(media.ImageFetcher(allowed, 50_000))
    return conversation.messages[0]["content"][0]


def linked(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize("role", ["user", "system", "assistant", "tool"])
def test_no_spelling_reaches_a_local_file(tmp_path, role):
    (path := tmp_path / "private.png").write_bytes(png("red"))
    for kind in ("image", "image_url", "image_pil", "input_image", None):
        for key in ("image", "image_url", "image_pil", "url", "path"):
            for source in (str(path), path.as_uri(), {"url": str(path)}, {"url": path.as_uri()}):
                with pytest.raises(ApiError, match=r"messages\[0\].content\[0\]"):
                    load({key: source} | ({"type": kind} if kind else {}), role=role)
    assert load(linked(data_url("red")) | {"path": str(path)}, role=role) == {"type": "image", "image": png("red")}


def test_only_listed_hosts_are_asked(hosts):
    listed, other = hosts
    for url in (f"http://{listed.name}/a.png", f"http://{listed.name}/a?to=/b.png"):
        assert load(linked(url), (listed.name,))["image"] == png("red")
    for url in (other.name, f"{listed.name}@{other.name}", f"{listed.name}/a?to=http://{other.name}"):
        with pytest.raises(ApiError, match="allowed-media-domains"):
            load(linked(f"http://{url}/a.png"), (listed.name,))
    with pytest.raises(ApiError, match="allowed-media-domains"):
        load(linked(f"http://{other.name}/a.png"), ("127.0.0.1",))
    assert other.seen == []


@pytest.mark.parametrize(
    ("path", "cause"), [("large", "max-body-bytes"), ("loop", "redirects"), ("missing", "404"), ("trickle", "seconds")]
)
def test_fetching_is_limited(hosts, monkeypatch, path, cause):
    if path == "trickle":
        monkeypatch.setattr(media, "FETCH_SECONDS", 0.3)
    with pytest.raises(ApiError, match=cause):
        load(linked(f"http://{hosts[0].name}/{path}"), (hosts[0].name,))


def test_a_vision_model_sees_what_is_sent(hosts, tmp_path):
    def answer(url, **extra):
        messages = user([linked(url), {"type": "text", "text": "the cat"}])
        options = {"temperature": 0, "max_tokens": 8, "logprobs": True, "extra_body": extra}
        return server.client.chat.completions.create(model="m", messages=messages, **options).choices

    (path := tmp_path / "private.png").write_bytes(png("red"))
    (folder := tmp_path / "model").mkdir()
    make_vision_model(folder)
    with serving(folder, tmp_path, "--allowed-media-domains", hosts[0].name, scripted=False) as server:
        red = answer(data_url("red"), cache_salt="a", speculate=False)
        assert red == answer(f"http://{hosts[0].name}/a.png", cache_salt="b", speculate=False)
        assert answer(data_url("red"))[0].message == red[0].message
        assert answer(data_url("blue"))[0].logprobs != red[0].logprobs
        text, options = {"type": "text", "text": "the cat"}, {"temperature": 0, "max_tokens": 8}
        source = {"type": "base64", "media_type": "image/png", "data": data_url("red").partition(",")[2]}
        message = server.call("/v1/messages", options | {"messages": user([{"type": "image", "source": source}, text])})
        parts = [{"type": "input_image", "image_url": data_url("red")}, text]
        response = server.call("/v1/responses", {"input": user(parts), "temperature": 0, "max_output_tokens": 8})
        assert message.json["content"][0]["text"] == red[0].message.content
        assert response.json["output"][0]["content"][0]["text"] == red[0].message.content
        for url in (str(path), path.as_uri(), "data:image/png;base64,AAAA", f"http://{hosts[1].name}/a.png"):
            reply = server.call("/v1/chat/completions", {"messages": user([linked(url)])})
            assert (reply.status, reply.json["error"]["param"]) == (400, "messages[0].content[0]")
            block = {"type": "image", "source": {"type": "url", "url": url}}
            assert server.call("/v1/messages", options | {"messages": user([block])}).status == 400
            assert server.call("/v1/responses", {"input": user([parts[0] | {"image_url": url}])}).status == 400
        server.wait_until_idle()
