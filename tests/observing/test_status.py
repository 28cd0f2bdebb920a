"""`peerlane status` on runtimes that are no nodes."""

import json
import subprocess

from scripting import BUILD, ENV, Case, peerlane


class Status(Case):
    def findings(self, *urls, status=0):
        found = json.loads(peerlane("status", *urls, "--json", status=status))
        return {(each["runtime"], each["operation"]): each for each in found["unpaired"]}

    def test_a_runtime_says_what_is_stuck_while_its_application_waits(self):
        a, b = self.start("a"), self.start("b")
        self.connect(a, b)
        url = a("address")
        a("receive 7 0 b", "fill 0")
        a.process.stdin.write(b"get 0\n")
        a.process.stdin.flush()
        status = json.loads(peerlane("status", url, "--json"))
        self.assertEqual((status["kind"], status["pending_operations"]), ("runtime", 2))
        self.assertEqual([each["unpaired"] for each in status["pending"]], [True, False])
        shown = peerlane("status", url)
        self.assertIn(f"Runtime 'a', pid {a.process.pid} on ", shown)
        self.assertIn("'b': connected by ipc", shown)
        self.assertIn("1 of id 1000 from 'b'", shown)
        self.assertRegex(
            shown, "receive 7 from 'b' on device 0 has waited .* a send of id 7 on 'b'"
        )
        b("send 7 0 a", "get 0")
        self.assertNotIn("refused", self.logged())

    def test_tcp_needs_the_secret_and_tls(self):
        url = self.start(listen="tcp://127.0.0.1:0", SCRIPTED_TLS="1")("address")
        self.assertIn("TLS", peerlane("status", url, status=1))
        refusal = peerlane("status", url, "--tls", status=1, PEERLANE_SECRET="other")
        self.assertIn("secrets differ", refusal)
        self.assertIn("needs the secret", peerlane("status", url, status=2, PEERLANE_SECRET=""))
        self.eventually(lambda: "2 logins were refused" in peerlane("status", url, "--tls"))

    def test_any_name_stays_text(self):
        url = self.start('"\\\x1b[2J\u00fc\U0001f600\udcff')("address")
        name = json.loads(peerlane("status", url, "--json"))["name"]
        self.assertEqual(name, '"\\\x1b[2J\u00fc\U0001f600\ufffd')
        self.assertNotIn("\x1b", peerlane("status", url))

    def test_of_several_it_says_on_which_side_a_partner_is_missing(self):
        a, b, c = runtimes = self.start("a"), self.start("b"), self.start("c")
        self.connect(*runtimes)
        urls = [each("address") for each in runtimes]
        self.assertIn("without a partner: none", peerlane("status", *urls))
        a("send 7 0 b", "send 7 1 b", "receive 4 2", "send 5 2 c", "send 3 3 c")
        b("receive 8 0 a", "receive 7 1 c", "receive_message 2 c")
        c("receive 5 0 a", "receive 6 1 b")  # The first has its partner, which is held back.
        expected = {
            ("a", "send 7 to 'b'"): "b",
            ("a", "receive 4"): "a",
            ("a", "send 3 to 'c'"): "c",
            ("b", "receive 8 from 'a'"): "a",
            ("b", "receive 7 from 'c'"): "c",
            ("b", "receive_message 2 from 'c'"): "c",
            ("c", "receive 6 from 'b'"): "b",
        }
        self.eventually(lambda: self.findings(*urls).keys() == expected.keys())
        found = self.findings(*urls)
        self.assertEqual({key: each["missing_on"] for key, each in found.items()}, expected)
        self.assertRegex(
            peerlane("status", *urls),
            "'a': send 7 to 'b', 2 times, for .*\n    'b' has posted no receive 7 from 'a'; "
            "it waits with receive 8 from 'a', receive 7 from 'c'\n",
        )
        without_c = self.findings(*urls[:2])["a", "send 3 to 'c'"]
        self.assertIsNone(without_c["missing_on"])
        self.assertIn("'c' is not among those that have answered", without_c["finding"])
        self.assertIn("both called 'a'", peerlane("status", urls[0], urls[0], status=2))

    def test_partners_that_have_no_connection_and_an_address_that_is_dead(self):
        a, b = self.start("a"), self.start("b")
        a("add_peer b", "send 1 0 b")
        b("add_peer a", "receive 1 0 a")
        urls = [a("address"), b("address"), f"unix:{self.folder}/dead.sock"]
        found = self.findings(*urls, status=1)["a", "send 1 to 'b'"]
        self.assertIsNone(found["missing_on"])
        self.assertRegex(found["finding"], "has posted receive 1 from 'a', but .* it is connecting")
        self.assertRegex(peerlane("status", *urls, status=1), "No answer: .*dead.sock")

    def test_a_node_is_compared_like_a_runtime_and_traces_too(self):
        config, url = self.folder / "node.json", f"unix:{self.folder}/node.sock"
        config.write_text(json.dumps({"name": "n", "devices": ["host"], "listen": [url]}))
        command = [BUILD / "peerlane", "serve", "--json", "--config", config]
        env = ENV | {"PEERLANE_TRACE": self.folder / "node.pftrace"}
        node = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self.log, env=env)
        self.addCleanup(node.communicate)
        self.addCleanup(node.kill)
        node.stdout.readline()
        a = self.start("a")
        a(f"add_peer n {url}", "send_message 1 n", "receive 2 0 n")
        self.assertEqual(
            self.findings(url, a("address"))["a", "receive 2 from 'n'"]["missing_on"], "n"
        )
        self.assertIn("n (pid", peerlane("trace", self.folder / "node.pftrace"))
