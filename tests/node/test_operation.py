"""What an operator sees: status, metrics, stops, faults and peers."""

import shutil
import signal
import subprocess

from plain_client import open_socket
from serving import CONFIGS, NodeCase, run


class Operation(NodeCase):
    def test_status_and_metrics_say_what_is_stuck_and_keep_text_as_text(self):
        node = self.start()
        client = self.connect(node.url)
        nasty = b'a"b\\\n\x1b[2J\xc2\x9b\xff{}'
        client.call("describe", nasty)
        client.call("add_peer", nasty, "")
        x, y = client.allocate(0, 100), client.allocate(1, 100)
        client.call("copy", 0, "", 10**10, 0, x, y)
        client.half("receive", 7, y)
        client.half("send", 8, x, peer=nasty)
        with self.fails("timeout"):
            client.wait(client.half("send", 9, x, seconds=0))

        shown = subprocess.run([node.process.args[0], "status", node.url], capture_output=True, check=True).stdout
        self.assertRegex(shown.decode(), r"receive 7 on device 1 has waited .* for a send of id 7")
        self.assertIn(b"for a connection with 'a", shown)
        self.assertEqual([each["id"] for each in node.status()["pending"]], [7, 8])
        for series, value in {
            'transfer_bytes_total{route="direct"}': 100,
            'transfer_duration_seconds_count{route="direct"}': 1,
            'failures_total{code="timeout"}': 1,
            "pending_halves": 2,
        }.items():
            self.assertEqual(node.metric(series), value)
        self.assertGreater(node.metric("oldest_pending_half_age_seconds"), 0)
        page = node.get("/metrics")[1]
        client.call("close")
        self.eventually(lambda: "client 1 'a" in node.log())
        for text in (shown.decode(), page, node.log()):
            self.assertNotRegex(text, "[\x1b\x9b]|\n\\\\x1b")
        if not shutil.which("promtool"):
            self.skipTest("promtool is missing")
        checked = subprocess.run(["promtool", "check", "metrics"], input=page, capture_output=True, text=True)
        self.assertEqual((checked.returncode, checked.stdout + checked.stderr), (0, ""))

    def test_http_turns_away_what_is_no_scrape(self):
        node = self.start()
        idle = [self.enterContext(open_socket(f"tcp://{node.metrics_address}")) for _ in range(100)]
        self.assertEqual(node.get("/healthz?x"), (200, "ok\n"))
        self.assertEqual(node.get("/")[0], 404)
        for caller, request, status in (
            (idle[-1], b"POST /metrics HTTP/1.1\r\n\r\n", b"405"),
            (idle[-2], b"\0\1\2\r\n\r\n", b"400"),
            (idle[-3], b"GET /" + b"x" * 8187, b"400"),
        ):
            caller.sendall(request)
            self.assertEqual(caller.recv(12)[9:], status)

    def test_sigterm_lets_waiting_halves_pair_and_takes_no_new_work(self):
        node = self.start()
        client = self.connect(node.url)
        x, y = client.allocate(0, 4), client.allocate(1, 4)
        got = client.half("receive", 1, y)
        client.call("fill", x, b"x")
        node.process.send_signal(signal.SIGTERM)
        self.eventually(lambda: node.get("/healthz")[0] == 503)
        with self.fails("shutting_down"):
            client.call("read", 0, [x])
        with self.fails("shutting_down"):
            self.connect(node.url)
        client.half("send", 1, x)
        client.wait(got)
        with self.fails("shutting_down", "stopping"):
            client.wait(99)
        self.assertEqual(node.process.wait(20), 0)
        self.assertFalse((self.folder / "node.sock").exists())

    def test_a_drain_ends_at_its_deadline_whatever_clients_do(self):
        node = self.start(limits={"drain_timeout": "200ms"})
        client, slow = self.connect(node.url), self.connect(node.url)
        slow.post("read", 0, [slow.allocate(0, 64 << 20)])
        got = client.half("receive", 1, client.allocate(0, 4), seconds=600)
        self.eventually(lambda: node.metric("pending_operations") == 2)
        node.process.send_signal(signal.SIGTERM)
        with self.fails("shutting_down"):
            client.wait(got)
        self.assertEqual(node.process.wait(20), 0)

    def test_after_a_fault_it_tells_every_client_and_exits(self):
        node = self.start()
        client, other = self.connect(node.url), self.connect(node.url)
        trap = client.compile(0, "__global__ void k() { __trap(); }", "k")
        with self.fails("device_lost"):
            client.wait(client.launch(0, trap, 1))
        with self.fails("device_lost", "restarted"):
            other.wait(1)
        self.assertEqual(node.process.wait(20), 1)

    def test_a_live_socket_stays_and_a_stale_one_is_replaced(self):
        node = self.start()
        second = run("serve", "--config", self.configure())
        self.assertEqual(second.returncode, 1)
        self.assertIn("in use", second.stderr)
        self.assertEqual(node.status()["name"], "node")
        node.kill()
        self.assertIn("no node answers", run("status", node.url).stderr)
        self.assertEqual(self.start().status()["state"], "serving")

    def test_the_shipped_pair_transfers_and_reconnects(self):
        for name in "ab":
            text = (CONFIGS / f"pair-{name}.json").read_text().replace("unix:/tmp/", "unix:")
            (self.folder / f"{name}.json").write_text(text)
        a = self.start(self.folder / "a.json")
        sender = self.connect(a.url)
        x = sender.allocate(0, 1 << 20)
        for life in (b"1", b"2"):
            b = self.start(self.folder / "b.json")
            receiver = self.connect(b.url)
            y = receiver.allocate(0, x[2])
            sender.post("fill", x, life)
            receiver.half("receive", 1, y, peer="a")
            sender.wait(sender.half("send", 1, x, peer="b"))
            self.assertEqual(receiver.call("read", 0, [y]), life * x[2])
            b.kill()
            self.eventually(lambda: not a.status()["peers"][0]["connected"])
