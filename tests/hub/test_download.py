"""The hub client against a mock hub on the loopback interface. Each scenario runs in a child process."""

import hashlib
import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from safetensors.numpy import save

NETWORK = {"layers": [{"type": "data", "size": 1}, {"name": "fc", "type": "fc", "size": 1, "bias": False}]}
OLD_COMMIT = "a" * 40
NEW_COMMIT = "b" * 40


def serialize_weights(value):
    return save({"fc.weight": np.full((1, 1), value, np.float32)})


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves someone/net, with two commits and no config.json, and someone/vit, with a config.json."""

    def get_body(self, repository, filename, commit):
        if filename == "model.safetensors":
            return serialize_weights(1 if commit == OLD_COMMIT else 2)
        if repository == "someone/vit":
            return json.dumps({"model_type": "dinov2"}).encode()
        return b""

    def send_headers(self):
        """Send the status and the headers, and return the body."""
        self.server.requests.append((self.path, self.headers["User-Agent"]))
        time.sleep(self.server.delays.pop(0) if self.server.delays else 0)
        if self.server.failures[self.command]:
            self.send_response(self.server.failures[self.command].pop(0))
            self.send_header("Retry-After", "0")
            self.send_header("Content-Length", "0")
            self.end_headers()
            return b""
        repository, _, file_path = self.path[1:].partition("/resolve/")
        revision, _, filename = file_path.partition("/")
        commit = OLD_COMMIT if revision == OLD_COMMIT else NEW_COMMIT
        is_known = repository in ("someone/net", "someone/vit")
        body = self.get_body(repository, filename, commit) if is_known else b""
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", len(body))
        if not body:
            self.send_header("X-Error-Code", "EntryNotFound" if is_known else "RepoNotFound")
        self.end_headers()
        return body

    def do_HEAD(self):
        self.send_headers()

    def do_GET(self):
        self.wfile.write(self.send_headers())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mock_hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.requests = []
        server.failures = {"HEAD": [], "GET": []}
        server.delays = []
        server.environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        server.environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_ETAG_TIMEOUT": str(10**9),  # a user's way to say "no limit"
            "HF_HUB_DOWNLOAD_TIMEOUT": str(10**9),
            "no_proxy": "*",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def run_script(mock_hub, script):
    mock_hub.requests.clear()
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, env=mock_hub.environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


DOWNLOAD_SCRIPT = f"""
import minidl
from minidl.hub.download import Repository

def get_size():
    return Repository("someone/net").get_download_size(["model.safetensors"])

def load_weight(**options):
    return minidl.build({NETWORK} | dict(pretrained=dict(source="someone/net", **options))).values[0]

print(get_size(), load_weight(), load_weight(revision="{OLD_COMMIT}"), get_size())
"""


def test_downloads_are_announced_pinned_and_cached(mock_hub):
    result = run_script(mock_hub, DOWNLOAD_SCRIPT)
    assert result.stdout.split() == [str(len(serialize_weights(2))), "2.0", "1.0", "0"]
    assert result.stderr.count("Downloading model.safetensors of someone/net") == 2
    assert "Downloading" not in run_script(mock_hub, DOWNLOAD_SCRIPT).stderr
    assert mock_hub.requests == []


SELECTION_SCRIPT = """
import huggingface_hub.constants
from minidl.autoconfig.backbones import select_backbone

backbone = select_backbone(None, "{source}")
print(backbone and backbone.config, huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY)
"""


def test_transient_errors_and_slow_responses_keep_the_backbone(mock_hub):
    mock_hub.failures = {"HEAD": [429, 503], "GET": [503]}
    mock_hub.delays = [1.5] * 3
    result = run_script(mock_hub, SELECTION_SCRIPT.format(source="someone/vit"))
    assert result.stdout.split() == ["dinov2_small", "True"]
    assert mock_hub.failures == {"HEAD": [], "GET": []}


@pytest.mark.parametrize(
    ("source", "failures", "cause", "request_count"),
    [("someone/vit", [503] * 10, "503", 4), ("someone/other", [], "404", 1)],
)
def test_persistent_error_warns_with_its_cause(mock_hub, source, failures, cause, request_count):
    mock_hub.failures["HEAD"] = list(failures)
    result = run_script(mock_hub, SELECTION_SCRIPT.format(source=source))
    assert result.stdout.split()[0] == "None"
    assert "DiagnosticWarning" in result.stderr
    assert cause in result.stderr
    assert len(mock_hub.requests) == request_count
