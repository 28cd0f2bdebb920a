"""Runs runtimes for a test. PEERLANE_BUILD names the build folder."""

import os
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

BUILD = Path(os.environ["PEERLANE_BUILD"])
SIM = os.environ.get("PEERLANE_SIM")
ENV = os.environ | {"PEERLANE_CACHE_DIR": str(BUILD / "tests/cache"), "PEERLANE_SECRET": "s" * 32}


def peerlane(*arguments, status=0, **variables):
    """Its output, and with a `status` of 2 its complaint."""
    command = [BUILD / "peerlane", *arguments]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=ENV | variables
    )
    assert result.returncode == status, result
    return result.stdout or result.stderr


class Runtime:
    """Call it with a line for scripted.cpp."""

    def __init__(self, name, listen, devices, log, variables):
        self.name = name
        command = [BUILD / "tests/scripted", name, listen, *devices]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=log, env=ENV | variables
        )

    def answer(self, line):
        self.process.stdin.write(os.fsencode(f"{line}\n"))
        self.process.stdin.flush()
        return self.process.stdout.readline().decode(errors="replace").rstrip("\n")

    def __call__(self, *lines):
        for line in lines:
            code, _, rest = self.answer(line).partition(" ")
            assert code == "ok", (line, code, rest)
        return rest

    def kill(self):
        self.process.kill()
        self.process.communicate()


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.log = self.enterContext((self.folder / "log").open("a+", errors="replace"))
        self.sockets = 0

    def start(self, name="a", listen=None, devices=("host", "host"), **variables):
        self.sockets += 1
        listen = listen or f"unix:{self.folder}/{self.sockets}.sock"
        runtime = Runtime(name, listen, devices, self.log, variables)
        self.addCleanup(runtime.kill)
        return runtime

    def connect(self, *runtimes):
        for i, caller in enumerate(runtimes):
            for listener in runtimes[:i]:
                caller(f"add_peer {listener.name} {listener('address')}")
                caller(f"send_message 1000 {listener.name}")

    def logged(self):
        self.log.seek(0)
        return self.log.read()

    def eventually(self, condition):
        end = time.monotonic() + 60
        while not (result := condition()):
            self.assertLess(time.monotonic(), end, "it never came true")
            time.sleep(0.02)
        return result
