"""The Hub's HTTP API on loopback, serving the folders under a root as repositories."""

import json
import re
import threading
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "d" * 40


@contextmanager
def serving_hub(root):
    """Yields its address, and the list of (method, path) that it has been asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.command, path := unquote(urlsplit(self.path).path)))
            if found := re.fullmatch(r"/api/models/([^/]+/[^/]+)(/tree)?(/.*)?", path):
                folder = root / found[1]
                files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*.*")}
                tree = [
                    {"type": "file", "path": name, "size": len(data), "oid": sha1(data).hexdigest()}
                    for name, data in files.items()
                ]
                info = {"id": found[1], "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
                return self._reply(json.dumps(tree if found[2] else info).encode() if files else None)
            found = re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path)
            return self._reply(file.read_bytes() if found and (file := root / found[1] / found[2]).is_file() else None)

        do_HEAD = do_GET

        def _reply(self, body):
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", str(len(body or b"")))
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header(*(("X-Error-Code", "RepoNotFound") if body is None else ("ETag", sha1(body).hexdigest())))
            self.end_headers()
            self.wfile.write(body if body and self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()
