"""Downloads, from a small stand-in for the model hub."""

import hashlib
import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

HELD, NEWER = "a" * 40, "b" * 40
FILES = {
    name: name.encode()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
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


def test_a_mirror_that_lags_gives_the_commit_that_it_holds(tmp_path):
    def fetch():
        program = "from outrider.checkpoint import hub; print(hub.fetch_model('a/b'))"
        address = f"http://127.0.0.1:{mirror.server_port}"
        env = os.environ | {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path)}
        printed = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
        return Path(printed.splitlines()[-1])

    with ThreadingHTTPServer(("127.0.0.1", 0), LaggingMirror) as mirror:
        Thread(target=mirror.serve_forever, daemon=True).start()
        folder = fetch()
        mirror.shutdown()
    assert folder.name == HELD
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == FILES
    assert fetch() == folder  # With the mirror gone.
