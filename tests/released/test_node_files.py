"""The configurations of 78c9552, and a program of that release as their nodes' client."""

import json
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

CONFIGS = Path(__file__).with_name("configs")
BUILD = Path(os.environ["PEERLANE_BUILD"])
SECRET = "0123456789abcdef"


def run(program, *arguments):
    result = subprocess.run([BUILD / program, *arguments], capture_output=True, timeout=240)
    assert result.returncode == 0, result
    return result.stdout


class Released(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        shutil.copytree(CONFIGS, self.folder, dirs_exist_ok=True)
        (self.folder / "secret").write_text(SECRET + "\n")

    def test_the_program_runs_on_its_own_devices(self):
        self.assertIn(b"still works", run("tests/released_program"))

    def test_each_configuration_is_valid_however_it_was_saved(self):
        for file in CONFIGS.iterdir():
            for encoding in ("utf-8", "utf-8-sig", "utf-16"):
                with self.subTest(file=file.name, encoding=encoding):
                    saved = self.folder / file.name
                    saved.write_text(file.read_text(), encoding=encoding, newline="\r\n")
                    checked = run("peerlane", "serve", "--config", saved, "--check", "--json")
                    self.assertTrue(json.loads(checked)["valid"])

    def test_the_program_runs_on_a_node_with_every_key(self):
        command = [BUILD / "peerlane", "serve", "--json", "--config", "every-key.json"]
        node = self.enterContext(subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE))
        self.addCleanup(node.kill)
        started = json.loads(node.stdout.readline())
        self.assertLessEqual({"name", "listen", "metrics"}, started.keys())
        unix, tcp = started["listen"]
        self.assertIn(b"still works", run("tests/released_program", tcp, SECRET))
        status = json.loads(run("peerlane", "status", unix, "--json"))
        self.assertEqual([peer["connected"] for peer in status["peers"]], [False, False])
        node.terminate()
        self.assertEqual(node.wait(60), 0)
