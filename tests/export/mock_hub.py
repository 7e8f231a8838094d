"""As much of the hub's HTTP interface as an upload uses, on loopback."""

import base64
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

TOKEN = "hf_" + "madeUp" * 6


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)


class Hub(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # by names such as models/me/tiny
        self.role = "write"
        self.scopes = {}
        self.orgs = [{"name": "Team", "roleInOrg": "write"}, {"name": "club", "roleInOrg": "read"}]
        self.full = set()  # the repositories that refuse commits

    def respond(self, path, body):
        if path == "/api/whoami-v2":
            return 200, {"name": "me", "orgs": self.orgs, "auth": {"accessToken": {"role": self.role} | self.scopes}}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        match = re.fullmatch(r"/api/(\w+/[^/]+/[^/]+)(?:/(\w+)/main)?", path)
        if not match or match[1] not in self.repos:
            return 404, {"error": "Repository not found"}
        name = match[1]
        action = match[2]
        repo = self.repos[name]
        if action == "tree":
            return 200, [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in repo.files]
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]}
        if action == "commit":
            return self.commit(name, body)
        return 200, {"id": name.partition("/")[2], "private": repo.private}

    def create(self, asked):
        name = f"{asked.get('type', 'model')}s/{asked['organization']}/{asked['name']}"
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repo(private=asked.get("visibility") == "private"))
        return status, {"url": self.page(name)}

    def commit(self, name, body):
        if name in self.full:
            return 403, {"error": f"Storage limit reached for {TOKEN}"}
        for change in map(json.loads, body.splitlines()):
            if change["key"] == "file":
                self.repos[name].files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            elif change["key"] == "deletedFile":
                del self.repos[name].files[change["value"]["path"]]
        return 200, {"commitUrl": f"{self.page(name)}/commit/{'0' * 40}", "commitOid": "0" * 40}

    def page(self, name):
        return f"{self.address}/{name.removeprefix('models/')}"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Authorization") == f"Bearer {TOKEN}":
            status, content = self.server.respond(urlsplit(self.path).path, body)
        else:
            status = 401
            content = {"error": "Invalid credentials"}
        reply = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    """Points the hub client at a new mock, with a token of the mock's own."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "ENDPOINT", hub.address)
        patch.setattr(constants, "HF_TOKEN_PATH", str(Path("no-token").resolve()))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setenv("HF_TOKEN", TOKEN)
        thread = threading.Thread(target=hub.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()
