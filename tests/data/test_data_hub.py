"""Hub sources, through the real client libraries against a stand-in for the hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lit_rubric.data import hub
from lit_rubric.data.loading import load_tasks
from lit_rubric.errors import InputError

COMMIT = "a" * 40
CARD = """---
configs:
- {config_name: easy, default: true, data_files: [{split: train, path: easy.parquet}]}
- {config_name: hard, data_files: [{split: val, path: hard.parquet}]}
---
"""
# A process of its own, because the libraries read HF_ENDPOINT as they are imported.
CLIENT = """
import sys, datasets
from lit_rubric.data.loading import load_tasks
from lit_rubric.errors import InputError

datasets.config.USE_PARQUET_EXPORT = False  # that service has another host
for source in sys.argv[1:]:
    try:
        print(*(task.id for task in load_tasks(source)))
    except InputError as error:
        print(error)
assert not datasets.are_progress_bars_disabled()
"""


def questions(*ids):
    return [{"id": name, "question": f"Who is {name}?", "answer": "Ann"} for name in ids]


def parquet(rows):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


FILES = {
    "README.md": CARD.encode(),
    "easy.parquet": parquet(questions("e1", "e2")),
    "hard.parquet": parquet(questions("h1")),
    "extra/more.jsonl": json.dumps(questions("007")[0]).encode(),
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        route = unquote(urlsplit(self.path).path)
        listing = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in FILES.items()]
        if route.startswith("/datasets/acme/quiz/resolve/"):
            self.reply(FILES.get(route.split("/", 6)[6]))
        elif route.startswith("/api/datasets/acme/quiz/paths-info/"):
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            self.reply(json.dumps([entry for entry in listing if entry["path"] in asked]).encode())
        elif route.startswith("/api/datasets/acme/quiz/tree/"):
            self.reply(json.dumps(listing).encode())
        elif route.startswith("/api/datasets/acme/quiz"):
            self.reply(json.dumps({"id": "acme/quiz", "sha": COMMIT}).encode())
        else:
            self.reply(None)

    do_HEAD = do_POST = do_GET

    def reply(self, body):
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound" if "/acme/quiz/" in self.path else "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-HF-Warning", "unauthenticated; You are sending unauthenticated requests to the HF Hub.")
        self.send_header("ETag", hashlib.sha256(body or b"").hexdigest()[:40])
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if body and self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def endpoint():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_files_and_splits_load_quietly_and_failures_are_one_line(endpoint, tmp_path):
    expected = {
        "hf://datasets/acme/quiz/extra/more.jsonl": "007",
        f"hf://datasets/acme/quiz@{COMMIT}/hard.parquet": "h1",
        "acme/quiz:train": "e1 e2",
        "acme/quiz:train[:1]": "e1",
        "acme/quiz/hard:val": "h1",
        "acme/quiz/hard:test": 'acme/quiz/hard:test: cannot get it from the hub: Unknown split "test"',
        "acme/absent:train": "acme/absent:train: cannot get it from the hub",
        "hf://datasets/acme/quiz/no.jsonl": "hf://datasets/acme/quiz/no.jsonl: cannot get it from the hub: 404",
    }
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": endpoint,
        "HF_HOME": str(tmp_path),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }
    run = subprocess.run([sys.executable, "-c", CLIENT, *expected], env=environment, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    for line, words in zip(run.stdout.splitlines(), expected.values(), strict=True):
        assert line.startswith(words) if "cannot" in words else line == words


@pytest.mark.parametrize("source", ["data/train.jsonl", "data/train", "data/train.jsonl:train", "hf://acme/quiz"])
def test_a_mistyped_path_is_not_looked_up(source, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(hub, "_asking_the_hub")
    with pytest.raises(InputError, match="no such file"):
        load_tasks(source)
