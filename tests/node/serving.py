"""Runs `peerlane serve` for a test. PEERLANE_PROGRAM names the program."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
import unittest
import urllib.error
import urllib.request
from pathlib import Path

from plain_client import Client, NodeError

PROGRAM = os.environ["PEERLANE_PROGRAM"]
CONFIGS = Path(__file__).resolve().parents[2] / "configs"
DEVICE = os.environ.get("PEERLANE_TEST_DEVICE", "host")


def run(*arguments, **options):
    return subprocess.run(
        [PROGRAM, *map(str, arguments)], capture_output=True, text=True, timeout=60, **options
    )


class Node:
    def __init__(self, file, **options):
        self.log_file = Path(file).with_suffix(".log")
        with self.log_file.open("w") as log:
            self.process = subprocess.Popen(
                [PROGRAM, "serve", "--json", "--config", file],
                **{"stdout": subprocess.PIPE, "stderr": log} | options,
            )
        with self.process.stdout as output:
            started = json.loads(output.readline() or self.log())
        self.urls = started["listen"]
        self.url = self.urls[0]
        self.metrics_address = started["metrics"]

    def log(self):
        return self.log_file.read_text(errors="replace")

    def status(self):
        return json.loads(run("status", self.url, "--json").stdout)

    def get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            page = opener.open(f"http://{self.metrics_address}{path}", timeout=30)
        except urllib.error.HTTPError as refusal:
            page = refusal
        with page:
            return page.status, page.read().decode()

    def metric(self, series):
        lines = self.get("/metrics")[1].splitlines()
        return next(
            float(line.split()[-1]) for line in lines if line.startswith(f"peerlane_{series} ")
        )

    def kill(self):
        self.process.kill()
        self.process.wait()


class NodeCase(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def configure(self, name="node", **keys):
        usual = {
            "name": name,
            "devices": [DEVICE, DEVICE],
            "listen": [f"unix:{name}.sock"],
            "metrics": "127.0.0.1:0",
            "allow_host_kernels": True,
        }
        file = self.folder / f"{name}.json"
        file.write_text(json.dumps(usual | keys))
        return file

    def start(self, file=None, options=None, **keys):
        """`options` are `Popen`'s."""
        node = Node(file or self.configure(**keys), **options or {})
        self.addCleanup(node.kill)
        return node

    def connect(self, url, **options):
        client = Client(url, **options)
        self.addCleanup(client.socket.close)
        return client

    @contextlib.contextmanager
    def fails(self, code, words=""):
        with self.assertRaises(NodeError) as caught:
            yield
        self.assertEqual(caught.exception.code, code, caught.exception)
        self.assertIn(words, str(caught.exception))

    def eventually(self, condition):
        end = time.monotonic() + 30
        while not condition():
            self.assertLess(time.monotonic(), end, "it never came true")
            time.sleep(0.01)
