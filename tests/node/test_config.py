"""Configuration files: the project's own, as people save them, and wrong ones."""

import json
import re

from serving import CONFIGS, NodeCase, run

try:
    import jsonschema
except ImportError:
    jsonschema = None

GOOD = '{"devices": ["host"], "listen": ["unix:a.sock"]'


class Files(NodeCase):
    def check(self, contents, *options):
        file = self.folder / "node.json"
        file.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return run("serve", "--check", "--config", file, *options, cwd="/")

    def test_the_shipped_files_are_valid(self):
        schema = json.loads((CONFIGS / "node.schema.json").read_text())
        files = sorted(set(CONFIGS.glob("*.json")) - {CONFIGS / "node.schema.json"})
        self.assertEqual(len(files), 4)
        for file in files:
            self.assertEqual(run("serve", "--check", "--config", file).returncode, 0, file)
            if jsonschema:
                jsonschema.validate(json.loads(file.read_text()), schema)

    def test_the_schema_and_the_docs_have_the_keys_that_the_node_has(self):
        schema = json.loads((CONFIGS / "node.schema.json").read_text())["properties"]
        docs = "".join(
            (CONFIGS.parent / "docs" / page).read_text() for page in ("node.md", "cpp.md")
        )
        for keys, text in (
            (schema, ', "?": 1}'),
            (schema["limits"]["properties"], ', "limits": {"?": 1}}'),
        ):
            known = self.check(GOOD + text).stderr.partition("use one of ")[2].strip().split(", ")
            self.assertEqual(set(known), set(keys))
            self.assertEqual(
                [key for key in known if f"`{key}`" not in docs and key != "$schema"], []
            )

    def test_files_as_people_save_them(self):
        text = (
            '// Nöde\n{\n  "devices": ["host"], /* one */\n  "listen": ["unix:sub/../ü.sock"]\n}\n'
        )
        encodings = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
        for encoding in encodings:
            for ending in ("\n", "\r\n", "\r"):
                result = self.check(text.replace("\n", ending).encode(encoding), "--json")
                self.assertEqual(
                    json.loads(result.stdout or "{}").get("listen"),
                    [f"unix:{self.folder}/ü.sock"],
                    (encoding, result.stderr),
                )

    def test_sizes_and_times_have_their_values(self):
        for written in ("1.5KiB", "1.5 kb", "1536", 1536, 1536.0):
            client = self.connect(
                self.start(
                    name="n", limits={"client_memory_bytes": written}, listen=[f"unix:{written!r}"]
                ).url
            )
            client.call("allocate", 0, 1536, 0, 0)
            with self.fails("out_of_memory", "is 1536"):
                client.call("allocate", 0, 1, 0, 0)
        node = self.start(limits={"client_timeout": "0.002 min"})
        client = self.connect(node.url)
        client.post("allocate", 0, 1, 0, 0)
        client.socket.sendall(b"\x82\0\0\0\x20\0\0\0\2" + bytes(23))
        with self.fails("peer_lost", "0.12 s"):
            client.wait(2)

    def test_a_file_in_the_place_of_a_socket_is_refused(self):
        checked = self.check('{"devices": ["host"], "listen": ["unix:node.json"]}')
        self.assertEqual(checked.returncode, 2)
        self.assertIn("no socket", checked.stderr)

    def test_a_socket_needs_its_folder_and_a_peers_does_not(self):
        for folder in ("absent", "node.json"):
            checked = self.check(f'{{"devices": ["host"], "listen": ["unix:{folder}/a.sock"]}}')
            self.assertEqual(checked.returncode, 2)
            self.assertIn(f"listen[0]: there is no folder '{self.folder}/{folder}'", checked.stderr)
        self.assertEqual(self.check(GOOD + ', "peers": {"b": "unix:absent/b"}}').returncode, 0)

    def test_a_fault_names_the_file_the_place_and_the_fix(self):
        (self.folder / "empty").write_text("\n")
        faults = {
            ',\n  "lsiten": []}': ":2:3: lsiten: there is no such key; did you mean 'listen'?",
            ',\n "limits": {\n  "Clients": 1}}': ":3:3: limits.Clients: .* did you mean 'clients'?",
            ',\n"devices": ["host"]}': ":2:1: devices is given twice",
            ', "peers": {"b": "",\n "b": ""}}': ":2:2: peers.b is given twice",
            ",\n}": ":2:1: .*remove the comma",
            '\n "name": "a"}': ":2:\\d+: .*missing comma",
            ",\n # why\n}": ":2:2: .*start a comment with //",
            ", 'name': 'a'}": "straight double quotes",
            "": "not closed",
            ', "allow_host_kernels": "true"}': "kernels: it is the text 'true'; give true or false",
            ', "name": 5}': "name: it is the number 5; give text",
            ', "log_level": "warn"}': "did you mean 'warning'?",
            ', "metrics": "9400"}': "HOST:PORT",
            ', "limits": {"clients": -1}}': "limits.clients: .*whole number from 1",
            ', "limits": {"clients": 1e999}}': "too large",
            ', "limits": {"frame_bytes": "4 gigs"}}': 'limits.frame_bytes: .*such as "64MiB"',
            ', "limits": {"drain_timeout": 30}}': 'such as "30s"',
            ', "peers": {"b": "tcp://127.0.0.1:1"}}': 'peers.b: TCP needs a secret.*"secret_file"',
            ', "secret_file": "absent"}': "secret_file: .*absent",
            ', "secret_file": "empty"}': "is empty",
            ', "tls": {"key_file": "empty"}}': "tls: .*certificate_file",
            ', "name": "\\u001b[2J", "peers": {"\\u001b[2J": ""}}': r"peers.\\x1b\[2J: .*own name",
            ', "limits": ' + "[" * 100_000: "nested too deeply",
        }
        wrong = {GOOD + text: words for text, words in faults.items()} | {
            '{"devices": ["host",\n  "gpu0"], "listen": ["unix:a"]}': r":2:3: devices\[1\]: .*gpu0",
            '{"devices": "host", "listen": ["unix:a"]}': "give a list",
            '{"devices": ["host"]}': 'lacks "listen"',
            "[]": "give an object",
            "": ":1:1: ",
        }
        for text, words in wrong.items():
            result = self.check(text)
            self.assertEqual(result.returncode, 2, text[:200])
            self.assertRegex(
                result.stderr, rf"^peerlane: {re.escape(str(self.folder))}/node.json:\d+:\d+: "
            )
            self.assertRegex(result.stderr, words)
        for path in (self.folder / "absent.json", self.folder, "/dev/zero"):
            self.assertEqual(run("serve", "--config", path).returncode, 2)
