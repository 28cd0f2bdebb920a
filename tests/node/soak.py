"""Soaks two nodes that are peers, and their clients, with kills and restarts."""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

from plain_client import HEADER, REQUESTS, Client, NodeError, pack
from serving import Node

MIB = 1 << 20
CLIENTS = 3
ANY_ROUTE, TCP = 0, 3
TIMEOUT = 1
# As long as a client's socket waits: what takes this long is stuck, however busy the machine.
PATIENCE = 30
# The heap keeps some of what was freed, and a connection the layouts of 4,096 views: about 4 MiB.
MEMORY_SLACK = 8 * MIB
# A connection's rings, and its relays of 2 MiB, two its own and four mapped, fill as they are used.
MOST_SHARED = 14 * MIB
# A `host` stream gets its thread at its first use, which may come late. The two devices have fewer.
MOST_STREAMS = 32
# What a kill or a busy machine may cause. Any other failure ends the soak.
EXCUSED = {"peer_lost", "timeout", "dependency_failed"}
COUNTS = ("transfers", "bytes", "messages", "kept buffers", "cut requests", "excused failures")


class Broken(AssertionError):
    pass


def require(holds, what):
    if not holds:
        raise Broken(what)


def until(condition, complaint):
    end = time.monotonic() + PATIENCE
    while not condition():
        require(time.monotonic() < end, complaint())
        time.sleep(0.005)


def payload(number, size):
    """It starts with its number, so that whoever finds it can check it."""
    return (pack(number) + random.Random(number).randbytes(size))[:size]


class Visit:
    """A connection with each node, on which one process plays both ends and so knows each byte."""

    def __init__(self, clients, slot, counts):
        self.clients, self.slot, self.counts = clients, slot, counts
        self.handles = []

    def count(self, what, amount=1):
        self.counts[COUNTS.index(what)] += amount

    def allocate(self, client, size, is_pinned=False):
        handle = client.post("allocate", random.randrange(2), size, 0, is_pinned)
        device = int.from_bytes(client.wait(handle)[:8], "little")
        self.handles.append((client, handle))
        return device, (handle, 0, size)

    def place(self, client, size):
        """A view of a kind that has its own way to a peer: mapped, by a layout, or relayed."""
        kind = random.choice(["range", "strided", "pinned"] if size % 64 == 0 else ["range"])
        if kind != "strided":
            return self.allocate(client, size, kind == "pinned")
        device, whole = self.allocate(client, 2 * size)
        view = client.post("strided", whole, [64], [size // 32], size // 64, 0)
        self.handles.append((client, view))
        return device, (view, 0, size)

    def settle(self, *requests):
        """Each must end, though another has failed."""
        results, failures = [], []
        for client, serial in requests:
            try:
                results.append(client.wait(serial))
            except (NodeError, ConnectionError) as failure:
                results.append(None)
                failures.append(failure)
        return results, failures

    def excuse(self, failures):
        for failure in failures:
            if not isinstance(failure, NodeError) or failure.code not in EXCUSED:
                raise failure
            self.count("excused failures")

    def transfer(self):
        a, b = random.choice(["ab", "ab", "ba", "ba", "aa", "bb"])
        sender, receiver = self.clients[a], self.clients[b]
        size = random.choice([random.randint(1, 999), 4096, 4096, 64 * random.randint(1, 4096)])
        if random.random() < 0.02:
            size = 5 * MIB  # Several chunks, of a write and of a transfer.
        number = random.getrandbits(63)
        expected = payload(number, size)
        route = random.choice([ANY_ROUTE, TCP]) if a != b else ANY_ROUTE
        (source, x), (target, y) = self.place(sender, size), self.place(receiver, size)
        results, failures = self.settle(
            (sender, sender.post("write", source, [x], raw=expected)),
            (sender, sender.half("send", number, x, b, TIMEOUT, route)),
            (receiver, receiver.half("receive", number, y, a, TIMEOUT, route)),
            (receiver, receiver.post("read", target, [y])),
        )
        require(results[3] in (None, expected), f"a wrong byte among {size} from {a} to {b}")
        self.excuse(failures)
        if not failures and a != b:
            self.count("transfers")
            self.count("bytes", size)

    def message(self):
        a, b = random.sample("ab", 2)
        sender, receiver = self.clients[a], self.clients[b]
        number = random.getrandbits(63)
        expected = payload(number, random.randint(0, 2000))
        results, failures = self.settle(
            (receiver, receiver.message("receive", number, a, TIMEOUT)),
            (sender, sender.message("send", number, b, TIMEOUT, expected)),
        )
        require(results[0] in (None, expected), f"a wrong message from {a} to {b}")
        self.excuse(failures)
        self.count("messages", not failures)

    def wait_in_vain(self):
        a, b = random.choice(["ab", "ba", "aa", "bb"])
        client, number = self.clients[a], random.getrandbits(63)
        side, (_, x) = random.choice(["send", "receive"]), self.allocate(client, 64)
        _, failures = self.settle((client, client.half(side, number, x, b, 0.001)))
        require(failures, f"a {side} succeeded without a partner")
        if getattr(failures[0], "code", None) != "timeout":
            self.excuse(failures)
        client.call("forget", number, b)

    def keep(self):
        """Checks and replaces what an earlier client of this slot has kept."""
        client, name, size = self.clients[random.choice("ab")], f"kept {self.slot}", 1 << 16
        try:
            device = client.wait(handle := client.post("open", name))[0]
        except NodeError as failure:
            require(failure.code == "not_found", failure)
        else:
            self.handles.append((client, handle))
            found = client.call("read", device, [(handle, 0, size)])
            require(
                found == payload(int.from_bytes(found[:8], "little"), size), "a wrong kept byte"
            )
            client.call("drop", name)
            self.count("kept buffers")
        device, x = self.allocate(client, size)
        client.call("write", device, [x], raw=payload(random.getrandbits(63), size))
        client.call("keep", name, x)

    def leave(self):
        """Properly, or with a half that waits, a read that is not taken, and part of a write."""
        for name, client in self.clients.items():
            if random.random() < 0.5:
                client.call("close")
                continue
            (device, x), (_, y) = self.allocate(client, MIB // 2), self.allocate(client, 64)
            client.half("receive", random.getrandbits(63), y, name)
            client.post("read", device, [x])
            body, write = pack((device, [x])), 128 + REQUESTS.index("write")
            frame = HEADER.pack(write, 0, 0, len(body), client.serial + 1, x[2], 0) + body
            client.socket.sendall((frame + bytes(50))[: random.randint(1, len(frame) + 50)])
            self.count("cut requests")

    def run(self):
        steps = [self.transfer] * 6 + [self.message, self.keep, self.wait_in_vain]
        for step in random.choices(steps, k=random.randint(1, 30)):
            step()
            # Some handles are left for the node to free.
            while len(self.handles) > 3:
                client, handle = self.handles.pop(0)
                client.call("release", handle)
        self.leave()


def visit_for_ever(urls, slot, counts, verdict):
    parent = os.getppid()
    try:
        while os.getppid() == parent:
            with contextlib.ExitStack() as sockets:
                try:
                    clients = {}
                    for name, url in urls.items():
                        clients[name] = Client(url, name=f"slot {slot}", space=f"slot {slot}")
                        sockets.enter_context(clients[name].socket)
                    Visit(clients, slot, counts).run()
                except (ConnectionError, FileNotFoundError):
                    time.sleep(0.01)
    except Exception:
        # A request that outlasts its timeout ends here too, as the socket's TimeoutError.
        draft = verdict.with_suffix(f".{slot}")
        draft.write_text(f"a client: {traceback.format_exc()}")
        draft.replace(verdict)


class Usage(NamedTuple):
    memory: int
    shared: int
    descriptors: int
    threads: int
    streams: int

    def __str__(self):
        return (
            f"{self.memory / MIB:.1f} MiB and {self.shared / MIB:.1f} shared, "
            f"{self.descriptors} descriptors, {self.threads} threads and {self.streams} of streams"
        )


class Watch:
    """Holds a node at rest to the most that it had during its warm-up."""

    def __init__(self, name, node):
        self.name, self.folder = name, Path(f"/proc/{node.process.pid}")
        self.warm = self.last = self.most = Usage(0, 0, 0, 0, 0)

    def sample(self):
        words = (self.folder / "status").read_text().split()
        resident = (1024 * int(words[words.index(key) + 1]) for key in ("RssAnon:", "RssShmem:"))
        descriptors, names = len(os.listdir(self.folder / "fd")), []
        for thread in (self.folder / "task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                names.append((thread / "comm").read_text())
        streams = names.count("pl-host-stream\n")
        passing = names.count("pl-pool\n")  # One for each pool at most, while it has idle memory.
        self.last = Usage(*resident, descriptors, len(names) - streams - passing, streams)
        return self.last

    def learn(self):
        samples = [time.sleep(0.01) or self.sample() for _ in range(5)]
        self.warm = Usage(*map(max, self.warm, map(min, *samples)))

    def grown(self):
        """The names of what is past its bound."""
        bound = self.warm._replace(
            memory=self.warm.memory + MEMORY_SLACK, shared=MOST_SHARED, streams=MOST_STREAMS
        )
        return [kind for kind, has in self.sample()._asdict().items() if has > getattr(bound, kind)]

    def check(self):
        """It frees some things in the background, and is given time for that."""
        until(
            lambda: not self.grown(),
            lambda: f"{self.name} has grown from {self.warm} to {self.last}",
        )
        self.most = Usage(*map(max, self.most, self.last))


class Soak:
    def __init__(self, folder, share):
        self.folder, self.share = folder, share
        self.verdict = folder / "verdict"
        self.urls = {name: f"unix:{folder}/{name}.sock" for name in "ab"}
        self.nodes, self.clients = {}, {}
        self.processes = multiprocessing.get_context("fork")
        # Without a lock, which a killed client might hold.
        self.counts = [self.processes.RawArray("Q", len(COUNTS)) for _ in range(CLIENTS)]
        self.node_kills = self.client_kills = 0
        self.began, self.time_before = time.monotonic(), self.processor_time()

    def total(self, what):
        return sum(each[COUNTS.index(what)] for each in self.counts)

    def processor_time(self):
        stats = (Path(f"/proc/{each.process.pid}/stat").read_text() for each in self.nodes.values())
        ticks = sum(int(field) for each in stats for field in each.rsplit(")")[1].split()[11:13])
        return sum(os.times()[:4]) + ticks / os.sysconf("SC_CLK_TCK")

    def start_node(self, name):
        file = self.folder / f"{name}.json"
        keys = {
            "name": name,
            "devices": ["host", "host"],
            "listen": [self.urls[name]],
            "peers": {other: url for other, url in self.urls.items() if other != name},
            # Little, so that what has room to fill cannot hide a leak.
            "limits": {"staging_bytes": "2MiB"},
        }
        file.write_text(json.dumps(keys))
        self.nodes[name] = Node(file)

    def kill_node(self, name):
        self.check_health()
        self.nodes.pop(name).kill()
        self.node_kills += 1

    def start_client(self, slot):
        self.clients[slot] = self.processes.Process(
            target=visit_for_ever, args=(self.urls, slot, self.counts[slot], self.verdict)
        )
        self.clients[slot].start()

    def kill_client(self, slot):
        client = self.clients.pop(slot)
        client.kill()
        client.join()
        client.close()
        self.client_kills += 1

    def check_health(self):
        for name, node in self.nodes.items():
            if node.process.poll() is not None:
                raise Broken(f"{name} has ended by itself: {node.log()[-2000:]}")
        if self.verdict.exists():
            raise Broken(self.verdict.read_text())

    def work(self):
        """Every client must get on, or a request that hangs would be hidden by the next kill."""
        place = COUNTS.index("transfers")
        for counts in self.counts * 3:
            until(
                lambda counts=counts, before=counts[place]: (
                    self.check_health() or counts[place] > before
                ),
                lambda: "a client is stuck, or none of its transfers succeed",
            )

    def rest(self, name):
        """Waits until that node has nothing to do, and has it give back what its pools cache."""
        client = Client(self.urls[name])
        status = {}

        def is_idle():
            status.update(json.loads(client.call("status")))
            is_connected = status["peers"][0]["connected"]
            work = len(status["clients"]), status["pending_operations"], is_connected
            return work == (1, 0, len(self.nodes) == 2)

        with client.socket:
            until(is_idle, lambda: f"{name} never comes to rest: {status}")
            for slot in range(CLIENTS):
                with contextlib.suppress(NodeError):
                    client.call("drop", f"kept {slot}")
            for device in range(2):
                client.call("trim", device)
            client.call("close")

    def cycle(self, victim, measure):
        """Clients live through one kill of the victim, if there is one, and die at the next."""
        for slot in range(CLIENTS):
            self.start_client(slot)
        for life in range(2):
            self.work()
            self.kill_client(slot := random.randrange(CLIENTS))
            self.start_client(slot)
            self.work()
            if victim:
                self.kill_node(victim)
                time.sleep(random.random() / 20)
                if life == 0:
                    self.start_node(victim)
        for slot in range(CLIENTS):
            self.kill_client(slot)
        self.check_health()
        for name in self.nodes:
            self.rest(name)
        measure()
        if victim:
            self.start_node(victim)
        # The pauses come here, so that kills find clients in the midst of requests.
        due = self.began + (self.processor_time() - self.time_before) / self.share
        time.sleep(max(0, due - time.monotonic()))

    def act(self, victim, seconds):
        watches = [Watch(name, node) for name, node in self.nodes.items() if name != victim]
        start = time.monotonic()
        for measure, part in ((Watch.learn, 0.2), (Watch.check, 1)):
            cycles = 0
            while cycles < 2 or time.monotonic() < start + part * seconds:
                self.cycle(victim, lambda measure=measure: [measure(each) for each in watches])
                cycles += 1
        for each in watches:
            print(
                f"{each.name}, with {victim or 'only clients'} killed: warm {each.warm}; "
                f"at most {each.most}; after {cycles} more cycles {each.last}",
                flush=True,
            )

    def run(self, seconds):
        try:
            for name in "ab":
                self.start_node(name)
            # A restart ends the connection, and so hides what grows with it: the last act has none.
            for victim in ("b", "a", None):
                self.act(victim, seconds / 3)
            print(*(f"{self.total(each)} {each}" for each in COUNTS), sep=", ")
            print(
                f"{self.node_kills} nodes and {self.client_kills} clients killed in "
                f"{time.monotonic() - self.began:.0f} s, with "
                f"{self.processor_time() - self.time_before:.0f} s of processor time"
            )
        finally:
            for slot in list(self.clients):
                self.kill_client(slot)
            for node in self.nodes.values():
                node.kill()


def soak(seconds, share):
    with tempfile.TemporaryDirectory() as folder:
        Soak(Path(folder), share).run(seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float, nargs="?", default=1200)
    parser.add_argument("--share", type=float, default=0.25, help="how much of a core it takes")
    soak(**vars(parser.parse_args()))
