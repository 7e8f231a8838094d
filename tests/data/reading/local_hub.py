"""Serves a folder on the loopback address as the hub serves a private data set."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from huggingface_hub import HfFileSystem

NAME = "owner/rows"
TOKEN = "hf_local"
COMMIT = "c" * 40
_FILE_URL = "/{repo_id}/resolve/{revision}/{filename}"
_RESOLVE = socket.getaddrinfo


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        files = {file.name: file.read_bytes() for file in self.server.folder.iterdir()}
        name = path.rpartition("/")[2]
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            self.send(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path and name in files:
            self.send_file(name, files[name])
        elif re.search(r"/(tree|paths-info)/\w+/?$", path):
            listed = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in files.items()]
            self.send(200, json.dumps(listed).encode())
        elif re.fullmatch(rf"/api/datasets/{NAME}(/revision/\w+)?", path):
            self.send(200, json.dumps({"id": NAME, "sha": COMMIT}).encode())
        else:
            self.send(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_GET = do_HEAD = do_POST = answer

    def send_file(self, name, data):
        if self.command == "GET":
            self.server.downloads.append(name)
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        part = data[int(span[1]) : int(span[2] or len(data)) + 1] if span else data
        self.send(206 if span else 200, part, {"ETag": hashlib.sha1(data).hexdigest()})

    def send(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def resolve_only_loopback(host, *arguments, **options):
    assert host == "127.0.0.1", f"a request was about to go to {host}"
    return _RESOLVE(host, *arguments, **options)


@contextmanager
def serving(folder, monkeypatch):
    """Points `datasets` at the folder, and at no other host. Gives the names of the files that are downloaded."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, monkeypatch.context() as patch:
        server.folder = folder.absolute()
        server.downloads = []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "datasets.config.HF_ENDPOINT": endpoint,
            "datasets.config.HF_HUB_OFFLINE": False,
            "datasets.config.HF_UPDATE_DOWNLOAD_COUNTS": False,
            "datasets.config.USE_PARQUET_EXPORT": False,
            "huggingface_hub.constants.ENDPOINT": endpoint,
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE": endpoint + _FILE_URL,
            "huggingface_hub.constants.HF_HUB_CACHE": str(Path("hub").absolute()),
            "huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY": True,
            "huggingface_hub.constants.HF_HUB_OFFLINE": False,
            "socket.getaddrinfo": resolve_only_loopback,
        }
        for name, value in settings.items():
            patch.setattr(name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.downloads
        finally:
            server.shutdown()
            HfFileSystem.clear_instance_cache()
