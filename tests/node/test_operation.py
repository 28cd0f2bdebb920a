"""What an operator sees: status, metrics, stops, faults and peers."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time
from unittest import mock

from plain_client import HEADER, open_socket, pack, timeout
from serving import CONFIGS, PROGRAM, NodeCase, run


class Operation(NodeCase):
    def test_status_and_metrics_say_what_is_stuck_and_keep_text_as_text(self):
        node = self.start()
        client = self.connect(node.url)
        nasty = b'a"b\\\n\x1b[2J\xc2\x9b\xff{}'
        client.call("describe", nasty, nasty, 0)
        client.call("add_peer", nasty, "")
        x, y = client.allocate(0, 100), client.allocate(1, 100)
        client.call("copy", 0, "", timeout(10), 0, x, "", y, "")
        client.call("keep", nasty, x)
        client.wait(client.message("send", 1))
        client.half("receive", 7, y)
        client.half("send", 8, x, peer=nasty)
        with self.fails("timeout"):
            client.wait(client.half("send", 9, x, seconds=0))

        shown = subprocess.run(
            [node.process.args[0], "status", node.url], capture_output=True, check=True
        ).stdout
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
        checked = subprocess.run(
            ["promtool", "check", "metrics"], input=page, capture_output=True, text=True
        )
        self.assertEqual((checked.returncode, checked.stdout + checked.stderr), (0, ""))

    def test_status_says_whose_each_thing_is(self):
        (self.folder / "secret").write_text("s")
        listen = ["unix:node.sock", "tcp://127.0.0.1:0"]
        node = self.start(listen=listen, secret_file="secret", peers={"b": ""})
        peer = self.start(self.configure("b", peers={"node": node.url}))
        alice = self.connect(node.url)
        alice.call("describe", "alice", "team", 1)
        bob = self.connect(node.urls[1], secret=b"s")
        bob.call("describe", "bob", "", 4321)
        alice.call("keep", "weights", alice.allocate(1, 2048))
        for client, data in ((alice, b"abc"), (alice, b"de"), (bob, b"f")):
            client.wait(client.message("send", 5, data=data))
        sender = self.connect(peer.url)
        sender.wait(sender.message("send", 6, "node", data=b"ghij"))
        bob.half("send", 7, bob.allocate(0, 64))
        bob.call("stats")

        status = node.status()
        for key, columns, rows in (
            ("clients", "name space pid", [("alice", "team", os.getpid()), ("bob", "", 4321)]),
            ("kept", "name device bytes client client_name", [("weights", 1, 2048, 1, "alice")]),
            (
                "messages",
                "id peer space client count bytes",
                [(5, "", "team", 0, 2, 5), (6, "b", "", 0, 1, 4), (5, "", "", 2, 1, 1)],
            ),
            ("pending", "id client bytes", [(7, 2, 64)]),
            ("peers", "name state route incarnation", [("b", "connected", "ipc", 1)]),
        ):
            found = [tuple(each[column] for column in columns.split()) for each in status[key]]
            self.assertEqual(found[: len(rows)], rows)
        self.assertEqual((status["kept_buffers"], status["waiting_messages"]), (1, 4))
        shown = run("status", node.url).stdout
        for words in (
            f"1 'alice' in space 'team' from .*, pid {os.getpid()},",
            "2 'bob' from tcp:.*, pid 4321,",
            "'b': connected by ipc, incarnation 1",
            "'weights': 2 KiB on device 1, kept by client 1 'alice'",
            "2 of id 5 in space 'team': 5 B",
            "1 of id 5 of client 2: 1 B",
            "1 of id 6 from 'b': 4 B",
            "client 2, 64 B: send 7 on device 0",
        ):
            self.assertRegex(shown, words)

    def test_sighup_drains_however_often_it_comes(self):
        node = self.start(options={"preexec_fn": lambda: signal.signal(1, signal.SIG_DFL)})
        client = self.connect(node.url)
        x, y = client.allocate(0, 4), client.allocate(1, 4)
        got = client.half("receive", 1, y)
        client.call("stats")
        node.process.send_signal(signal.SIGHUP)
        self.eventually(lambda: node.get("/healthz")[0] == 503)
        node.process.send_signal(signal.SIGHUP)
        time.sleep(0.2)
        client.half("send", 1, x)
        client.wait(got)
        self.assertEqual(node.process.wait(20), 0)

    def test_under_nohup_it_ignores_sighup(self):
        node = self.start(options={"preexec_fn": lambda: signal.signal(1, signal.SIG_IGN)})
        node.process.send_signal(signal.SIGHUP)
        time.sleep(0.2)
        self.assertEqual(node.get("/healthz")[0], 200)

    def full_pipe(self):
        """Its reading end as a file, and its writing end, which would block."""
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(writing, b"\n" * 4096)
        os.set_blocking(writing, True)
        return map(self.enterContext, (os.fdopen(reading, "rb"), os.fdopen(writing, "wb")))

    def test_it_serves_and_stops_though_nobody_reads_its_output(self):
        _, pipe = self.full_pipe()
        command = [PROGRAM, "serve", "--config", self.configure()]
        process = self.enterContext(subprocess.Popen(command, stdout=pipe, stderr=pipe))
        self.addCleanup(process.kill)
        url = f"unix:{self.folder}/node.sock"
        self.eventually(lambda: run("status", url).returncode == 0)
        for _ in range(20):
            self.connect(url).call("close")
        self.assertEqual(subprocess.run(command, stderr=pipe, timeout=30).returncode, 1)
        self.assertTrue(os.get_blocking(pipe.fileno()))
        process.terminate()
        self.assertEqual(process.wait(20), 0)

    def test_each_line_of_a_stalled_log_comes_later_or_is_counted(self):
        log, pipe = self.full_pipe()
        node = self.start(options={"stderr": pipe})
        pipe.close()
        clients = 1500  # With two lines each, and the longest name, they are over 1 MiB.
        for _ in range(clients):
            client = self.connect(node.url, name=b"\1" * 255)
            client.call("close")
            client.socket.close()
        self.eventually(lambda: node.metric("clients") == 0)
        node.process.terminate()
        text = log.read().decode()
        (dropped,) = re.findall(r"(\d+) lines were dropped", text)
        written = len(re.findall(r"has come|has gone|draining", text))
        self.assertEqual(written + int(dropped), 2 * clients + 1)
        self.assertLess(len(text), 5 << 18)

    def test_a_client_that_takes_no_heartbeats_stays(self):
        node = self.start(limits={"client_timeout": "10ms"})
        client = self.connect(node.url, beat_ms=2)
        time.sleep(1.5)
        client.call("stats")

    def test_a_pause_of_both_is_blamed_on_neither(self):
        node = self.start(limits={"client_timeout": "1s"})
        client = self.connect(node.url)
        request = HEADER.pack(130, 0, 0, 32, 1, 0, 0) + pack((0, 4, 0, 0))
        client.socket.sendall(request[:40])
        time.sleep(0.05)
        node.process.send_signal(signal.SIGSTOP)
        time.sleep(1.2)
        node.process.send_signal(signal.SIGCONT)
        time.sleep(0.05)
        client.socket.sendall(request[40:])
        self.assertEqual(len(client.wait(1)), 32)

    def test_a_stop_does_not_wait_for_a_paired_transfer_with_a_peer(self):
        limits = {"drain_timeout": "10ms", "peer_timeout": "1min"}
        a = self.start(self.configure("a", peers={"b": ""}, limits=limits))
        b = self.start(self.configure("b", peers={"a": a.url}))
        receiver, sender = self.connect(a.url), self.connect(b.url)
        x = sender.allocate(0, 4)
        sender.half("receive", 1, x, seconds=600)
        sender.half("send", 2, x, "a", seconds=600)
        got = receiver.half("receive", 2, receiver.allocate(0, 4), "b", seconds=600)
        self.eventually(lambda: "its partner on 'b'" in str(a.status()["pending"]))
        a.process.terminate()
        with self.fails("shutting_down"):
            receiver.wait(got)
        self.assertEqual(a.process.wait(20), 0)

    def test_a_stop_does_not_wait_for_the_rest_of_a_write(self):
        node = self.start(limits={"drain_timeout": "10ms"})
        client = self.connect(node.url)
        x = client.allocate(0, 13 << 20)
        body = pack((0, [x]))
        client.socket.sendall(HEADER.pack(135, 0, 0, len(body), 2, x[2], 0) + body + bytes(5 << 20))
        node.process.terminate()
        self.assertEqual(node.process.wait(20), 0)

    def test_status_ignores_no_tls_file(self):
        url = self.start().url
        for option in ("--certificate-file", "--key-file", "--authority-file"):
            self.assertIn("tls lacks a file", run("status", url, option, "a.pem").stderr)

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
        self.assertEqual([each["id"] for each in node.status()["pending"]], [1])
        client.wait(client.allocate(0, 4)[0])
        client.half("send", 1, x)
        client.wait(got)
        with self.fails("shutting_down", "stopping"):
            client.wait(99)
        self.assertEqual(node.process.wait(20), 0)
        self.assertFalse((self.folder / "node.sock").exists())

    def test_sigterm_lets_a_long_write_end_and_none_begin(self):
        node = self.start()
        client, late = self.connect(node.url), self.connect(node.url)
        x, y = client.allocate(0, 13 << 20), late.allocate(0, 9 << 20)
        late.wait(y[0])
        body = pack((0, [x]))
        client.socket.sendall(HEADER.pack(135, 0, 0, len(body), 2, x[2], 0) + body + bytes(5 << 20))
        node.process.send_signal(signal.SIGTERM)
        self.eventually(lambda: node.get("/healthz")[0] == 503)
        with self.fails("shutting_down"):
            late.call("write", 0, [y], raw=bytes(y[2]))
        client.socket.sendall(bytes(8 << 20))
        self.assertEqual(client.wait(2), b"")
        self.assertEqual(node.process.wait(20), 0)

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

    def test_clients_hear_of_the_end_though_a_kernel_never_ends(self):
        node = self.start(limits={"drain_timeout": "10ms"})
        client = self.connect(node.url)
        spin = client.compile(0, "__global__ void k(volatile int* x) { while (*x == 0) {} }", "k")
        x = client.allocate(0, 4)
        client.call("fill", x, b"\0")
        launched = client.launch(0, spin, 1, x)
        client.call("stats")
        node.process.send_signal(signal.SIGTERM)
        with self.fails("shutting_down", "stopping"):
            client.wait(launched)
        self.assertEqual(node.process.wait(20), 1)

    def test_a_compiler_and_its_files_go_with_the_node(self):
        compiler, fifo, scratch = (self.folder / name for name in ("c++", "fifo", "scratch"))
        compiler.write_text(f"#!/bin/sh\n(echo began; sleep 100) >{fifo} &\nwait\n")
        compiler.chmod(0o700)
        scratch.mkdir()
        os.mkfifo(fifo)
        said = self.enterContext(os.fdopen(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb", 0))
        with mock.patch.dict(os.environ, PEERLANE_HOST_CXX=str(compiler), TMPDIR=str(scratch)):
            node = self.start(devices=["host"])
        self.connect(node.url).post("compile", 0, ["k"], "", "k.cu", [], [], [], 0, 0, "", 0)
        self.eventually(lambda: said.read(99) == b"began\n")
        self.assertIsNone(said.read(99))
        node.kill()
        self.eventually(lambda: said.read(99) == b"")
        self.assertEqual(list(scratch.iterdir()), [])

    def test_a_lost_client_leaves_though_its_partner_is_stuck(self):
        node = self.start(limits={"clients": 2})
        lost, stuck = (self.connect(node.url, space="s") for _ in range(2))
        y = stuck.allocate(0, 4)
        stuck.half("receive", 1, y, seconds=600)
        sent = stuck.half("send", 2, y, seconds=600)
        lost.half("receive", 2, lost.allocate(1, 4), seconds=600)
        self.eventually(lambda: node.status()["pending_operations"] == 3)
        lost.socket.close()
        with self.fails("peer_lost"):
            stuck.wait(sent)
        self.eventually(lambda: node.metric("clients") == 1)

    def test_a_profile_covers_no_launch_of_another_client(self):
        node = self.start()
        timed, stuck = self.connect(node.url), self.connect(node.url)
        profile = timed.post("start_profile", 0)
        timed.wait(profile)
        y = stuck.allocate(0, 4)
        stuck.half("receive", 1, y, seconds=600)
        stuck.launch(0, stuck.compile(0, "__global__ void k(int* x) { ++*x; }", "k"), 1, y)
        stuck.call("stats")
        self.assertEqual(len(timed.call("end_profile", profile)), 8)

    def test_one_client_cannot_open_the_profiles_of_all(self):
        node = self.start()
        greedy, other = self.connect(node.url), self.connect(node.url)
        profiles = [greedy.post("start_profile", 0) for _ in range(300)]
        greedy.wait(profiles[63])
        with self.fails("resource_limit", "64 open profiles"):
            greedy.wait(profiles[64])
        greedy.call("stats")
        other.call("start_profile", 0)
        for way, profile in (("end_profile", profiles[0]), ("release", profiles[1])):
            greedy.call(way, profile)
            greedy.call("start_profile", 0)
            with self.fails("resource_limit"):
                greedy.call("start_profile", 0)

    def test_a_client_that_leaves_drops_no_turn_with_a_peer(self):
        a = self.start(self.configure("a", peers={"b": ""}))
        b = self.start(self.configure("b", peers={"a": a.url}))
        leaver, sender = self.connect(a.url), self.connect(b.url)
        x, y = sender.allocate(0, 4), leaver.allocate(0, 4)
        sent = sender.half("send", 7, x, "a")
        leaver.wait(leaver.half("receive", 7, y, "b"))
        sender.wait(sent)
        with self.fails("timeout"):
            sender.wait(sender.half("send", 7, x, "a", seconds=1))
        leaver.call("close")
        self.eventually(lambda: a.metric("clients") == 0)
        sender.call("clear_failure", x)
        sender.half("send", 7, x, "a")
        late = self.connect(a.url)
        with self.fails("timeout"):
            late.wait(late.half("receive", 7, late.allocate(0, 4), "b"))

    def test_forgetting_an_id_of_a_peer_leaves_the_nodes_own_turn_to_its_client(self):
        node = self.start(peers={"b": ""})
        client = self.connect(node.url)
        with self.fails("timeout"):
            client.wait(client.half("send", 7, client.allocate(0, 4), "node", seconds=0))
        client.call("forget", 7, "b")
        self.assertEqual(node.metric("failed_turns"), 1)
        client.call("close")
        self.eventually(lambda: node.metric("failed_turns") == 0)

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
