"""Downloads, from a small stand-in for the model hub."""

import hashlib
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest

HELD, NEWER = "a" * 40, "b" * 40
FILES = {
    name: name.encode()
    for name in (
        *("config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json"),
    )
}


class LaggingMirror(BaseHTTPRequestHandler):
    """It describes the main branch as a commit that it does not hold, which has one more file."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        name, headers = path.rpartition("/")[2], {"X-Repo-Commit": HELD}
        if "/resolve/" in path and name in FILES:
            body = FILES[name]
            headers["ETag"] = f'"{hashlib.sha1(body).hexdigest()}"'
        elif "/revision/" in path:
            siblings = [{"rfilename": each} for each in ("chat_template.jinja", *FILES)]
            about = {"id": "a/b", "sha": NEWER if name == "main" else name, "siblings": siblings}
            body = json.dumps(about).encode()
        elif path.endswith(f"/tree/{HELD}"):
            listed = [
                {"type": "file", "path": n, "size": len(d), "oid": hashlib.sha1(d).hexdigest()}
                for n, d in FILES.items()
            ]
            body = json.dumps(listed).encode()
        else:
            return self.send_error(404)
        self.send_response(200)
        for header in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


@contextmanager
def mirror():
    with ThreadingHTTPServer(("127.0.0.1", 0), LaggingMirror) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def fetch(address, cache):
    program = "from outrider.checkpoint import hub; print(hub.fetch_model('a/b'))"
    env = os.environ | {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(cache)}
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=env, text=True, capture_output=True, check=True)
    return Path(done.stdout.splitlines()[-1])


def test_a_mirror_that_lags_gives_the_commit_that_it_holds(tmp_path):
    with mirror() as address:
        folder = fetch(address, tmp_path)
    assert folder.name == HELD
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == FILES
    assert fetch(address, tmp_path) == folder  # With the mirror gone.


def test_a_copy_without_its_stop_tokens_is_completed_or_else_refused(tmp_path):
    with mirror() as address:
        (wanted := fetch(address, tmp_path) / "generation_config.json").unlink()
        assert fetch(address, tmp_path) == wanted.parent and wanted.exists()
    wanted.unlink()
    with pytest.raises(subprocess.CalledProcessError) as raised:
        fetch(address, tmp_path)
    assert "lacks generation_config.json, and downloading" in raised.value.stderr
