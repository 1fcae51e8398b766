"""A Hugging Face hub on this machine's loopback, with an empty cache of its own."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from huggingface_hub import constants, file_download, hf_api

from pretrained.hub import open_repo


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        api = re.fullmatch(r"/api/\w+/(\w+/[\w-]+)(?:/revision/(\w+))?\??", self.path)
        repo, revision, *name = (api or re.fullmatch(r"(?:/datasets)?/(.+)/resolve/(\w+)/(.+)", self.path)).groups()
        commit = hub.refs.get((repo, revision or "main"), revision)
        if status := hub.failing.get(name[0] if name else "api"):
            return self.answer(status)
        if (repo, "main") not in hub.refs or commit not in hub.commits:
            return self.answer(
                404, {"X-Error-Code": "RevisionNotFound" if (repo, "main") in hub.refs else "RepoNotFound"}
            )
        files = hub.commits[commit]
        if api:
            listing = {"id": repo, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self.answer(200, body=json.dumps(listing).encode())
        if name[0] not in files:
            return self.answer(404, {} if hub.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = files[name[0]]
        self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, content)

    do_HEAD = do_GET

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class LocalHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.refs, self.commits, self.requests = {}, {}, []
        self.failing = {}  # a file's name, or "api" -> the status to answer with
        self.is_mirror = False  # whose 404 has none of the hub's headers

    def publish(self, repo, folder):
        """Makes the folder's files the repo's main branch, and returns the commit."""
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        self.commits[commit] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
        self.refs[repo, "main"] = commit
        return commit

    def new_launch(self):
        open_repo.cache_clear()
        self.requests.clear()

    def stop(self):
        self.shutdown()
        self.server_close()


@contextmanager
def local_hub(monkeypatch):
    hub = LocalHub()
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{hub.server_port}"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", url)
    for module in (constants, file_download):  # before 1.0, the second has a copy
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub-cache").resolve()))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(hf_api.api, "endpoint", url)
    assert file_download.hf_hub_url("org/tiny", "config.json").startswith(url)
    hub.new_launch()
    try:
        yield hub
    finally:
        hub.stop()
        hub.new_launch()
