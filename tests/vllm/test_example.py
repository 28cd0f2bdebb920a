"""The example, and so vLLM's servers, the router, the metrics and the default secret."""

import contextlib
import http.server
import json
import os
import runpy
import socket
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "tools/examples/vllm/disaggregate.py"


def test_the_example_answers_from_loaded_pages(tmp_path):
    unset = ("PEERLANE_SECRET", "VLLM_ENABLE_V1_MULTIPROCESSING")
    environment = {key: value for key, value in os.environ.items() if key not in unset}
    environment["XDG_STATE_HOME"] = str(tmp_path)
    output = subprocess.check_output([sys.executable, EXAMPLE], env=environment, text=True)
    # A page of 128 tokens: 30 layers of 3 heads, each with 64 keys and 64 values in bfloat16.
    assert "Paris" in output and f"loaded {128 * 30 * 3 * 128 * 2:,} bytes" in output


class Echo(http.server.BaseHTTPRequestHandler):
    """As a prefiller, it gives the request that it got as its ticket."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"kv_transfer_params": body}).encode())


def test_the_router_goes_around_engines_that_are_down():
    example = runpy.run_path(EXAMPLE)
    with contextlib.ExitStack() as stack:
        echo = stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Echo))
        threading.Thread(target=echo.serve_forever, daemon=True).start()
        stack.callback(echo.shutdown)
        closed = stack.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        up, down = (f"http://127.0.0.1:{it.getsockname()[1]}" for it in (echo.socket, closed))
        arguments = ["--prefiller", up, down, "--decoder", down, up]
        router = stack.enter_context(example["server"](EXAMPLE.with_name("router.py"), *arguments))
        example["wait_for"](*router)
        body = {"prompt": "a", "n": 2, "stream": True, "kv_transfer_params": "the client's"}
        prefill = {"prompt": "a", "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        for ticket in (prefill, None):
            url = f"{router[0]}/v1/completions"
            with urllib.request.urlopen(url, json.dumps(body).encode()) as reply:
                decoded = json.load(reply)["kv_transfer_params"]
            assert decoded == {**body, "kv_transfer_params": ticket}
