import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Server(ThreadingHTTPServer):
    """Records what it is asked, and fails, unless `answers` has a body for the path's end."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.asked = []
        self.answers = {}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(
            (self.path, self.rfile.read(int(self.headers.get("Content-Length", 0))).decode("latin1"))
        )
        answer = self.server.answers.get(self.path.rpartition("/")[2])
        body = json.dumps(answer).encode()
        self.send_response(503 if answer is None else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_PUT = do_HEAD = do_CONNECT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with Server() as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture(autouse=True)
def sealed(own_folder_and_environment, tmp_path, server):
    """No account, no telemetry, and every address that a client knows leads to `server`."""
    for name in list(os.environ):
        if name.startswith(("WANDB", "SWANLAB", "TRACKIO", "HF_", "HUGGING", "XDG")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    (tmp_path / "home").mkdir()
    addresses = ["WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL", "SWANLAB_API_HOST", "HF_ENDPOINT"]
    os.environ.update(
        dict.fromkeys([*addresses, "HTTP_PROXY", "HTTPS_PROXY"], server.url),
        NO_PROXY="127.0.0.1",
        HOME=str(tmp_path / "home"),
        WANDB_ERROR_REPORTING="false",
        WANDB_X_DISABLE_MACHINE_INFO="true",
        HF_HUB_DISABLE_TELEMETRY="1",
    )
