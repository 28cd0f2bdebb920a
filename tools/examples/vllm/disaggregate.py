"""Starts a prefiller, a decoder and a router on this machine, and asks them one question.

Options that it does not know go to both engines.
"""

import argparse
import contextlib
import json
import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

QUESTION = "Answer in one sentence: what is the capital of France?"


@contextlib.contextmanager
def server(*command: str) -> Iterator[tuple[str, "subprocess.Popen[bytes]"]]:
    """Runs a Python command on a free port of the loopback, and yields its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    command = (sys.executable, *command, "--host", "127.0.0.1", "--port", port)
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            yield f"http://127.0.0.1:{port}", process
        finally:
            process.terminate()


def wait_for(url: str, process: "subprocess.Popen[bytes]") -> None:
    while process.poll() is None:
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", int(url.rsplit(":", 1)[1]))).close()
            return
        time.sleep(0.2)
    sys.exit(f"The server for {url} has exited.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options, others = parser.parse_known_args()

    def engine(role: str) -> list[str]:
        config = {
            "kv_connector": "PeerlaneConnector",
            "kv_connector_module_path": "peerlane.vllm",
            "kv_role": role,
        }
        return [
            # What `vllm serve` runs. That command itself fails in some rebuilds of vLLM.
            *("-m", "vllm.entrypoints.launchers.api_server.entry", "--model", options.model),
            *("--kv-transfer-config", json.dumps(config)),
            # Small enough for the two to share a GPU, or a CPU.
            *("--gpu-memory-utilization", "0.2", "--kv-cache-memory-bytes", str(512 << 20)),
            *("--max-model-len", "2048", "--enforce-eager", *others),
        ]

    script = str(Path(__file__).with_name("router.py"))
    with (
        server(*engine("kv_producer")) as prefiller,
        server(*engine("kv_consumer")) as decoder,
        server(script, "--prefiller", prefiller[0], "--decoder", decoder[0]) as router,
    ):
        for each in (prefiller, decoder, router):
            wait_for(*each)
        body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
        request = urllib.request.Request(
            f"{router[0]}/v1/chat/completions", json.dumps({**body, "max_tokens": 32}).encode()
        )
        with urllib.request.urlopen(request, timeout=600) as reply:
            answer = json.load(reply)["choices"][0]["message"]["content"]
        with urllib.request.urlopen(f"{decoder[0]}/metrics", timeout=60) as reply:
            counts = re.findall(r"peerlane_loaded_bytes_total\{.*\} (.+)", reply.read().decode())
    loaded = int(sum(map(float, counts)))
    print(f"{QUESTION}\n{answer}\nThe decoder loaded {loaded:,} bytes from the prefiller.")
    sys.exit(0 if loaded else 1)


if __name__ == "__main__":
    main()
