"""A stand-in for the Hugging Face hub, on loopback."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Answers for `server.repos` as the hub does, except that a missing file gets a mirror's bare 404.

    `server.answer`, a status and headers, takes the place of every answer. With `server.lists`, it also
    lists a model's files, which not every mirror does.
    """

    def do_HEAD(self):
        repo, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        if name:
            self.server.requests.append((self.command, name))
        body = self.server.repos.get(repo, {}).get(name, b"")
        if repo == "org/bad-token":
            status, headers = 401, {"X-Error-Message": "Invalid credentials in Authorization header"}
        elif repo == "org/disabled":
            status, headers = 403, {"X-Error-Message": "Access to this resource is disabled."}
        elif self.server.answer:
            status, headers = self.server.answer
        elif repo not in self.server.repos:
            status, headers = 401, {"X-Error-Code": "GatedRepo" if repo == "org/gated" else "RepoNotFound"}
        elif revision not in ("main", COMMIT):
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif not body:
            status, headers = 404, {}
        else:
            status, headers = 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        self.send_response(status)
        for header in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        if self.server.lists and self.path.startswith("/api/models/"):
            names = self.server.repos[self.path.removeprefix("/api/models/").partition("/tree/")[0]]
            self.send_response(200)
            self.end_headers()
            rows = [{"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in names]
            self.wfile.write(json.dumps(rows).encode())
            return
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def point_at(monkeypatch, port):
    template = f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{port}")


def set_offline(monkeypatch, offline=True):
    """For this process, where huggingface_hub has read the variable already, and for its children."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    monkeypatch.setenv("HF_HUB_OFFLINE", str(int(offline)))


@contextlib.contextmanager
def mock_hub(repos, cache, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repos, server.requests, server.answer, server.lists = repos, [], None, False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_at(monkeypatch, server.server_port)
        set_offline(monkeypatch, False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("HF_HUB_CACHE", str(cache))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
        yield server
        server.shutdown()
