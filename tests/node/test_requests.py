"""A client that keeps to the protocol, and clients that do not."""

import os
import random
import socket
import struct
import subprocess
import sys
from pathlib import Path

from plain_client import HEADER, REQUESTS, Client, NodeError, open_socket, pack, timeout
from serving import DEVICE, PROGRAM, NodeCase

ADD = "__global__ void add(unsigned* x, unsigned value) { x[threadIdx.x] += value; }"


def call(name, *fields):
    """As a plan holds it."""
    return 128 + REQUESTS.index(name), pack(fields)


class Requests(NodeCase):
    def works(self, client):
        x = client.allocate(0, 5)
        client.post("write", 0, [x], raw=b"hello")
        self.assertEqual(client.call("read", 0, [x]), b"hello")
        client.call("release", x[0])

    def test_a_client_from_the_docs_allocates_launches_and_transfers(self):
        client = self.connect(self.start().url)
        add = client.compile(0, ADD, "add")
        x, y = client.allocate(0, 16), client.allocate(1, 16)
        client.post("write", 0, [x], raw=struct.pack("<4I", 1, 2, 3, 4))
        client.launch(0, add, 4, x, struct.pack("<I", 10))
        backwards = (client.post("strided", x, [4], [-4], 4, 12), 0, 16)
        client.half("send", 7, backwards)
        got = client.half("receive", 7, y)
        self.assertEqual(struct.unpack("<4I", client.call("read", 1, [y])), (14, 13, 12, 11))
        self.assertEqual(client.wait(got)[:8], pack(0))
        client.message("send", 1, data=b"shape")
        self.assertEqual(client.wait(client.message("receive", 1)), b"shape")
        large = random.Random(1).randbytes(9 << 20)
        z = client.allocate(0, len(large))
        client.post("write", 0, [z], raw=large)
        self.assertEqual(client.call("read", 0, [z]), large)
        self.assertEqual(client.call("close"), b"")

    def test_tcp_needs_the_secret_and_silence_is_dropped(self):
        (self.folder / "secret").write_bytes(b"correct horse\r\n")
        listen = ["unix:node.sock", "tcp://127.0.0.1:0"]
        node = self.start(listen=listen, secret_file="secret", limits={"peer_timeout": "300ms"})
        for secret in (b"", b"correct"):
            with self.fails("unauthorized"):
                self.connect(node.urls[1], secret=secret)
        for greeting in (b"", b"GET / HTTP/1.1\r\n\r\n", HEADER.pack(130, 0, 0, 0, 1, 0, 0)):
            with open_socket(node.urls[1]) as stranger:
                stranger.sendall(greeting)
                self.assertEqual(len(stranger.makefile("rb").read()), 48)
        self.eventually(lambda: node.metric('failures_total{code="unauthorized"}') == 2)
        self.assertEqual(node.status()["refused_logins"], 2)
        self.works(self.connect(node.urls[1], secret=b"correct horse"))
        self.assertNotIn("horse", node.log())
        if os.geteuid() == 0:  # Only root can call as another user.
            self.folder.chmod(0o711)
            (self.folder / "node.sock").chmod(0o666)
            os.seteuid(65534)
            try:
                stranger = open_socket(node.urls[0])
            finally:
                os.seteuid(0)
            with stranger:
                self.assertEqual(stranger.recv(48), b"")
            self.assertEqual(node.status()["refused_logins"], 3)

    def test_another_version_is_refused_with_both_numbers(self):
        node = self.start()

        def hello(version):
            return b"peerlane" + struct.pack("<II", version, 0) + bytes(32)

        with open_socket(node.url) as older:
            older.sendall(hello(7))
            self.assertEqual(older.makefile("rb").read(12), hello(5)[:12])
            self.eventually(lambda: "version 7 of the protocol, and this runtime 5" in node.log())
        with self.fails("unavailable", "version 1 of the node's protocol, and the node 4"):
            self.connect(node.url, version=1)

        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self.folder / "older.sock"))
            listener.listen()
            listener.settimeout(30)
            command = [PROGRAM, "status", f"unix:{self.folder}/older.sock"]
            status = self.enterContext(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
            with listener.accept()[0] as caller:
                caller.sendall(hello(1))
                said = status.communicate(timeout=30)[1]
        self.assertIn("version 1 of the protocol, and this runtime 5", said)

    def test_halves_whose_manifests_differ_both_fail(self):
        client = self.connect(self.start().url)
        x, y = client.allocate(0, 8), client.allocate(1, 8)
        float16, bfloat16 = b"a\2\2", b"a\4\2"
        sent = client.half("send", 1, x, manifest=bfloat16)
        for half in (client.half("receive", 1, y, manifest=float16), sent):
            with self.assertRaisesRegex(NodeError, r"bfloat16.*\bfloat16"):
                client.wait(half)
        with self.fails("invalid_argument", "manifest"):
            client.wait(client.half("send", 1, x, manifest=b"?"))
        client.half("send", 1, x, manifest=float16)
        client.wait(client.half("receive", 1, y, manifest=float16))

    def test_a_message_that_is_put_back_is_the_next(self):
        client = self.connect(self.start().url)
        for data in (b"first", b"second"):
            client.message("send", 1, data=data)
        client.call("put_back", 1, "", client.wait(client.message("receive", 1)), 0)
        for data in (b"first", b"second"):
            self.assertEqual(client.wait(client.message("receive", 1)), data)

    def test_only_the_first_request_names_a_client(self):
        client = self.connect(self.start().url, name="a", space="s")
        client.call("describe", "a", "s", 0)
        for name, space in (("b", "s"), ("a", "t")):
            with self.fails("invalid_argument", "first request"):
                client.call("describe", name, space, 0)

    def test_a_large_write_is_one_operation_in_little_memory(self):
        node = self.start()
        writer, reader = self.connect(node.url), self.connect(node.url)
        x = writer.allocate(0, 64 << 20)
        writer.call("keep", "x", x)
        body = pack((0, [x]))
        writer.socket.sendall(HEADER.pack(135, 0, 0, len(body), 3, x[2], 0) + body)
        writer.socket.sendall(b"w" * (60 << 20))
        (pending,) = node.status()["pending"]
        self.assertEqual((pending["bytes"], pending["client"]), (x[2], 1))
        pinned = f'memory_used_bytes{{device="0",name="{DEVICE}",pool="pinned"}}'
        self.assertLessEqual(node.metric(pinned), 16 << 20)
        last = (reader.post("open", "x"), x[2] - 4, 4)
        read = reader.post("read", 0, [last])
        filled = reader.post("fill", last, b"r")
        reader.call("stats")
        writer.socket.sendall(b"w" * (4 << 20))
        self.assertEqual(reader.wait(read), b"wwww")
        reader.wait(filled)
        self.assertEqual(reader.call("read", 0, [(last[0], x[2] - 6, 6)]), b"wwrrrr")

    def test_by_default_only_its_unix_socket_listens(self):
        file = self.folder / "least.json"
        file.write_text('{"devices": ["host"], "listen": ["unix:least.sock"]}')
        node = self.start(file)
        process = Path(f"/proc/{node.process.pid}")
        own = {os.readlink(each).strip("socket:[]") for each in (process / "fd").iterdir()}
        for table in ("tcp", "tcp6", "udp", "udp6"):
            if (rows := process / "net" / table).exists():
                self.assertEqual(
                    own & {row.split()[9] for row in rows.read_text().splitlines()[1:]}, set()
                )
        with self.fails("unauthorized", "allow_host_kernels"):
            self.connect(node.url).compile(0, ADD, "add")

    def test_what_a_client_does_not_hold_is_refused(self):
        node = self.start()
        client, other = self.connect(node.url), self.connect(node.url)
        x, freed = client.allocate(0, 64), client.allocate(0, 64)
        client.post("fill", x, b"x")
        client.call("release", freed[0])
        for ref, code in (
            ((99, 0, 1), "not_found"),
            (freed, "not_found"),
            ((x[0], 0, 65), "invalid_argument"),
            ((x[0], 64, 1), "invalid_argument"),
            ((x[0], -1, 2), "invalid_argument"),
        ):
            for name, *fields in (
                ("read", 0, [ref]),
                ("fill", ref, b"y"),
                ("send", 1, "", 0, 0, 0, ref, ""),
                ("keep", "k", ref),
                ("concat", [ref]),
            ):
                with self.fails(code):
                    client.call(name, *fields)
            with self.fails(code):
                client.call("write", 0, [ref], raw=bytes(ref[2]))
        with self.fails("not_found"):
            other.call("read", 0, [x])
        with self.fails("invalid_argument", "device"):
            client.call("read", 1, [x])
        with self.fails("size_mismatch"):
            client.call("write", 0, [x], raw=bytes(100_000))
        self.assertEqual(client.call("read", 0, [x]), b"x" * 64)

    def test_a_broken_frame_ends_that_connection_alone(self):
        node = self.start(limits={"frame_bytes": "1MiB"})
        bystander = self.connect(node.url)
        for frame, code in (
            (HEADER.pack(130, 0, 0, 2**32 - 1, 1, 0, 0), "resource_limit"),
            (HEADER.pack(130, 0, 0, 0, 5, 0, 0), "invalid_argument"),
        ):
            client = self.connect(node.url)
            client.socket.sendall(frame)
            with self.fails(code):
                client.wait(1)
        for name, *fields in (
            ("allocate", 0),
            ("read", 0, 2**60),
            ("compile", 0, [b"k"], 2**62),
            ("allocate", 0, 1, 2, 0),
        ):
            with self.fails("invalid_argument", "cut short"):
                bystander.call(name, *fields)
        with self.fails("unavailable", "type 128"):
            bystander.call("hello")
        self.works(bystander)

    def test_plans_refuse_malformed_calls_and_end_with_their_client(self):
        node = self.start(devices=["host"])
        client = self.connect(node.url)
        x, y = client.allocate(0, 4), client.allocate(0, 4)
        fill, other = call("fill", x, b"a"), call("fill", x, b"b")
        plan = client.post("record", [fill, fill])
        client.call("run", plan, [(1, other)])
        self.assertEqual(client.call("read", 0, [x]), b"bbbb")
        for wrong in (call("read", 0, [x]), call("record", []), call("fill"), call("fill", x, b"")):
            with self.fails("invalid_argument", "call 2 of the plan"):
                client.call("record", [fill, wrong])
            with self.fails("invalid_argument"):
                client.call("run", plan, [(0, wrong)])
        for changes in ([(2, fill)], [(1, fill), (0, fill)], [(-1, fill)]):
            with self.fails("invalid_argument", "rising"):
                client.call("run", plan, changes)
        with self.fails("not_found", "plan"):
            client.call("run", x[0], [])
        self.assertEqual(client.call("read", 0, [x]), b"bbbb")

        waits = client.post("record", [call("receive", 1, "", timeout(300), 0, y, b""), fill])
        for _ in range(3):
            client.post("run", waits, [])
        self.works(client)
        client.socket.close()
        self.eventually(lambda: node.status()["devices"][0]["bytes_in_use"] == 0)

    def test_a_waiting_run_holds_no_memory_for_its_failed_calls(self):
        node = self.start(devices=["host"])
        client = self.connect(node.url)
        x, longer, late = (client.allocate(0, size) for size in (4, 8, 4))
        fails = call("copy", 0, "", timeout(300), 0, x, b"", longer, b"")
        waits = call("receive", 1, "", timeout(300), 0, late, b"")
        plan = client.post("record", [waits] + [fails] * 3000)

        def resident_bytes_after(runs):
            for _ in range(runs):
                client.post("run", plan, [])
                client.call("read", 0, [x])
            pages = Path(f"/proc/{node.process.pid}/statm").read_text().split()[1]
            return int(pages) * os.sysconf("SC_PAGESIZE")

        before = resident_bytes_after(2)
        self.assertLess(resident_bytes_after(30) - before, 40 << 20)

    def test_random_requests_never_harm_the_node(self):
        node = self.start(devices=["host"], limits={"client_memory_bytes": "1MiB"})
        client = self.connect(node.url)
        add = client.compile(0, "__global__ void k(unsigned*, unsigned) {}", "k")
        x = client.allocate(0, 64)
        dice = random.Random(1)
        numbers = (0, 0, 0, 1, 1, 2, 3, 4, 8, 19, 64, 97, 112, add, x[0], 2**31, 2**63, -1, -4)
        names = sorted(set(REQUESTS) - {"close", "release", "compile", "add_peer"})
        launch = [0, add, 0, *[1] * 6, 0, 1, 1, 1, *[0] * 5, 2, 112, 3, *x, 105, 4, 4, 7]
        for _ in range(5000):
            name = dice.choice(names)
            fields = [
                x if dice.random() < 0.2 else dice.choice(numbers)
                for _ in range(dice.randrange(14))
            ]
            if name == "launch":
                fields = list(launch)
                fields[dice.randrange(9, len(fields))] = dice.choice(numbers)
            client.post(name, *fields)
            try:
                client.call("cancel", client.serial)
            except NodeError as error:
                self.fail(f"{name} {fields}: {error}")
        self.works(self.connect(node.url))

    def test_a_client_that_reads_nothing_stalls_nobody_and_is_dropped(self):
        node = self.start(limits={"client_timeout": "1s"})
        slow = self.connect(node.url)
        x = slow.allocate(0, 64 << 20)
        for _ in range(100):
            slow.post("read", 0, [x])
        other = self.connect(node.url)
        self.works(other)
        other.call("trim", 0)
        self.eventually(lambda: node.metric("clients") == 1)
        self.assertEqual(node.status()["devices"][0]["bytes_in_use"], 0)

    def test_a_write_that_is_cut_short_marks_its_bytes(self):
        node = self.start()
        client, other = self.connect(node.url), self.connect(node.url)
        x = client.allocate(0, 10 << 20)
        client.call("keep", "x", x)
        body = pack((0, [x]))
        client.socket.sendall(HEADER.pack(135, 0, 0, len(body), 3, x[2], 0) + body + bytes(5 << 20))
        client.socket.close()
        self.eventually(lambda: node.metric("clients") == 1)
        for offset in (0, x[2] - 1):
            with self.fails("dependency_failed", "lost"):
                other.call("read", 0, [(other.post("open", "x"), offset, 1)])

    def test_1000_clients_that_die_in_mid_request_leave_nothing(self):
        node = self.start(log_level="warning")
        process = Path(f"/proc/{node.process.pid}")

        def die(number):
            client = Client(node.url)
            x = client.allocate(0, 1 << 16)
            client.half("send", number, x)
            client.post("read", 0, [x])
            body = pack((0, [x]))
            request = HEADER.pack(135, 0, 0, len(body), 4, x[2], 0) + body + bytes(x[2])
            client.socket.sendall(request[: number * 37 % (100 if number % 2 else len(request))])
            client.socket.close()

        def held():
            self.eventually(lambda: node.metric("clients") == 0)
            resident = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
            return (
                len(list((process / "fd").iterdir())),
                len(list((process / "task").iterdir())),
                resident,
            )

        for number in range(100):
            die(number)
        descriptors, threads, resident = held()
        killed = "import os, sys, plain_client; plain_client.Client(sys.argv[1]).allocate(0, 9)"
        killed += "; os.kill(os.getpid(), 9)"
        subprocess.run(
            [sys.executable, "-c", killed, node.url], cwd=Path(__file__).parent, check=False
        )
        for number in range(1000):
            die(number)
            if number % 100 == 99:
                held()  # On a busy machine they would pile up, and the heap keeps its peak.
        self.eventually(lambda: (now := held())[0] <= descriptors and now[1] <= threads + 2)
        self.assertLess(held()[2] - resident, 32 << 20)
        for series in (
            "pending_operations",
            "failed_turns",
            f'memory_used_bytes{{device="0",name="{DEVICE}",pool="device"}}',
        ):
            self.assertEqual(node.metric(series), 0)
