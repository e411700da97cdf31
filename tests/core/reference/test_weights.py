"""Each test asks a mock Hub on loopback from a new process, as the Hub's client reads its address once."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

CONTENT = b"weights" * 100
PROGRAM = """
from chroma3d.core.reference import weights
{setup}
try:
    print(len(weights.find_weights().read_bytes()), "bytes")
except weights.ModelUnavailableError as error:
    print(error)
"""


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        if self.server.hangs_on == self.command:
            self.server.released.wait()
            return
        self.send_response(self.server.status)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(CONTENT).hexdigest())
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(CONTENT)

    def do_GET(self):
        self.do_HEAD()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.status, server.hangs_on, server.released = [], 200, None, threading.Event()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.released.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def find(hub, tmp_path):
    def run(setup="", **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_SYMLINKS_WARNING": "1",
            "HF_HUB_ETAG_TIMEOUT": "100000",
            "HF_HUB_DOWNLOAD_TIMEOUT": "100000",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", PROGRAM.format(setup=setup)]
        done = subprocess.run(
            command, env=environment | variables, cwd=tmp_path, capture_output=True, text=True, timeout=120
        )
        assert (done.returncode, done.stderr) == (0, "")
        (line,) = done.stdout.splitlines()
        return line

    return run


def test_downloads_once_and_then_leaves_the_network_alone(hub, find):
    assert find("weights.ANSWER_SECONDS = 60") == f"{len(CONTENT)} bytes"
    assert "/facebook/dinov2-small/resolve/main/model.safetensors" in hub.requests
    hub.requests.clear()
    assert find() == f"{len(CONTENT)} bytes"
    assert hub.requests == []


def test_offline_mode_asks_nobody(hub, find):
    assert "HF_HUB_OFFLINE" in find(HF_HUB_OFFLINE="1")
    assert hub.requests == []


def test_a_failing_hub_is_asked_only_once(hub, find):
    hub.status = 503
    assert "503" in find("weights.ANSWER_SECONDS = 60")
    assert len(hub.requests) == 1


@pytest.mark.parametrize(
    ("method", "setup"),
    [
        ("HEAD", "weights.ANSWER_SECONDS = 0.5"),
        ("GET", "weights.ANSWER_SECONDS, weights.STALL_SECONDS = 60, 1.5"),
    ],
)
def test_a_hanging_hub_is_abandoned(hub, find, method, setup):
    hub.hangs_on = method
    assert "no answer" in find(setup)
