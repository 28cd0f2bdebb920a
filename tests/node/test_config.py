"""Configuration files: the project's own, as people save them, and wrong ones."""

import json
import os
import re
import shutil
import subprocess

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
            self.assertNotIn(":9400", file.read_text(), "that is dcgm-exporter's port")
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
        marked = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
        for mark, encoding in [("", "utf-8")] + [("\ufeff", each) for each in marked]:
            for ending in ("\n", "\r\n", "\r"):
                result = self.check((mark + text.replace("\n", ending)).encode(encoding), "--json")
                self.assertEqual(
                    json.loads(result.stdout or "{}").get("listen"),
                    [f"unix:{self.folder}/ü.sock"],
                    (encoding, result.stderr),
                )

    def shell(self, command):
        subprocess.run(command, shell=True, check=True, cwd=self.folder, capture_output=True)

    def test_utf_16_without_a_mark_is_refused_until_it_is_converted(self):
        for encoding in ("UTF-16LE", "UTF-16BE"):
            refused = self.check((GOOD + ', "name": "ü"}').encode(encoding))
            self.assertEqual(refused.returncode, 2)
            self.assertIn("UTF-16 without a byte-order mark", refused.stderr)
            self.shell(refused.stderr.split("`")[1] + " node.json > new && mv new node.json")
            self.assertEqual(self.start(self.folder / "node.json").status()["name"], "ü")
            (self.folder / "a.sock").unlink()

    def start_with_secret(self):
        return self.start(listen=["tcp://127.0.0.1:0"], secret_file="secret").url

    def test_a_secret_is_its_bytes(self):
        for secret in (b"\x9c\0\xc8\xc9\xca", b"\0\0ab", b"\xff\xfea\0", b"\xef\xbb\xbf a"):
            (self.folder / "secret").write_bytes(secret + b" \t\v\f\r\n")
            url = self.start_with_secret()
            self.connect(url, secret=secret)
            self.assertEqual(
                run("status", url, "--secret-file", self.folder / "secret").returncode, 0
            )
        for given, status in ((secret + b"\r\n", 0), (b" a", 1), (b" \n", 2)):
            result = run("status", url, env=os.environb | {b"PEERLANE_SECRET": given})
            self.assertEqual(result.returncode, status, result.stderr)
        self.assertIn("set PEERLANE_SECRET", result.stderr)

    def test_a_secret_that_was_saved_as_marked_or_wide_text_can_be_converted(self):
        for encoding, step in (
            ("utf-16", "iconv -f UTF-16 -t UTF-8 secret"),
            ("utf-16-le", "iconv -f UTF-16LE -t UTF-8 secret"),
            ("utf-16-be", "iconv -f UTF-16BE -t UTF-8 secret"),
            ("utf-8-sig", "tail -c +4 secret"),
        ):
            (self.folder / "secret").write_text("correct horse\r\n", encoding)
            self.shell(f"{step} > new && cat new > secret && rm new")
            self.connect(self.start_with_secret(), secret=b"correct horse")

    def test_an_expired_certificate_fails_the_check_and_is_logged(self):
        if not shutil.which("openssl"):
            self.skipTest("openssl is missing")
        self.shell("openssl req -newkey ed25519 -nodes -keyout key -out request -subj /CN=n")
        for name, days in (("valid", 1), ("expired", -1)):
            self.shell(f"openssl x509 -req -in request -signkey key -days {days} -out {name}")
        self.shell("cat expired valid > bundle")
        for certificate, authority, fault in (
            ("valid", "bundle", ""),
            ("valid", "expired", "authority_file"),
            ("expired", "valid", "certificate_file"),
        ):
            tls = {"certificate_file": certificate, "key_file": "key", "authority_file": authority}
            checked = run("serve", "--check", "--config", self.configure(tls=tls))
            self.assertEqual(checked.returncode, 2 if fault else 0, checked.stderr)
            self.assertRegex(checked.stderr, f"{fault} .*expired on 2" if fault else "^$")
        self.assertIn("expired on", self.start(tls=tls).log())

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
            ', "include_paths": ["absent"]}': r"include_paths\[0\]: there is no folder",
            ', "include_paths": "."}': "give a list",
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
            "": ":1:1: .*the file is empty",
            f"```json\n{GOOD}}}\n```": ":1:1: .*remove the backticks",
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
