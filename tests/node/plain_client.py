"""A client of a node, written from docs/node-protocol.md with the standard library alone."""

import hmac
import os
import socket
import struct

ANSWER, REFUSED, TAKEN, DATA, HEARTBEAT, GOODBYE = range(100, 106)
REQUESTS = """hello describe allocate release strided blocks concat write read fill clear_failure
compile load launch send receive copy cancel send_message receive_message forget keep open drop
add_peer remove_peer route memory_usage trim tensor_map start_profile end_profile pending stats
status close peers put_back on_peer unsubscribe expose withdraw remote get put
record run""".split()
CODES = """success invalid_argument not_found out_of_memory resource_limit compile_failed
size_mismatch timeout cancelled dependency_failed device_lost peer_lost unauthorized unavailable
shutting_down""".split()
HEADER = struct.Struct("<BBHIQQQ")


class NodeError(Exception):
    def __init__(self, code, text):
        self.code = CODES[code]
        super().__init__(f"{self.code}: {text.decode(errors='replace')}")


def pack(value):
    """A tuple is a record, and a list has a count."""
    if isinstance(value, int):
        return (value % 2**64).to_bytes(8, "little")
    if isinstance(value, str):
        value = value.encode()
    if isinstance(value, bytes):
        return pack(len(value)) + value
    return (pack(len(value)) if isinstance(value, list) else b"") + b"".join(map(pack, value))


def timeout(seconds):
    """One that does not wait for a lost peer to come back."""
    return int(seconds * 10**9), 0


def open_socket(url):
    if url.startswith("tcp://"):
        host, port = url[6:].rsplit(":", 1)
        return socket.create_connection((host, int(port)), timeout=30)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(30)
    connection.connect(url[5:])
    return connection


class Client:
    def __init__(self, url, secret=b"", version=4, name="", space="", beat_ms=0):
        self.socket = open_socket(url)
        self.serial = 0
        self.outcomes = {}
        self.data = {}
        try:
            self.greet(secret, version, beat_ms)
            if name or space:
                self.call("describe", name, space, os.getpid())
        except BaseException:
            self.socket.close()
            raise

    def greet(self, secret, version, beat_ms):
        own = b"peerlane" + struct.pack("<II", 5, 0) + os.urandom(32)
        self.socket.sendall(own)
        said = own + self.take(48)
        self.socket.sendall(hmac.digest(secret, b"D" + said, "sha256"))
        if self.take(32) != hmac.digest(secret, b"L" + said, "sha256"):
            raise NodeError(CODES.index("unauthorized"), b"the secrets differ")
        self.socket.sendall(HEADER.pack(128, 0, 0, 0, 0, version, beat_ms))
        self.hear()

    def take(self, count):
        got = bytearray()
        while len(got) < count:
            got += (more := self.socket.recv(count - len(got)))
            if not more:
                raise ConnectionError("the node has closed the connection")
        return bytes(got)

    def hear(self):
        kind, error, _, length, serial, first, second = HEADER.unpack(self.take(32))
        body = self.take(length)
        if kind == GOODBYE:
            raise NodeError(error, body)
        if kind == DATA:
            self.data.setdefault(serial, []).append((first, second, body))
        if kind in (ANSWER, REFUSED):
            for each in range(serial, serial + first + 1):
                self.outcomes[each] = NodeError(error, body) if error else body

    def post(self, name, *fields, raw=b""):
        """Returns its serial, which is also the handle of what it makes."""
        self.serial += 1
        body = pack(fields)
        kind = 128 + REQUESTS.index(name)
        self.socket.sendall(
            HEADER.pack(kind, 0, 0, len(body), self.serial, len(raw), 0) + body + raw
        )
        return self.serial

    def wait(self, serial):
        """Returns the bytes that it has read or received, if any; or else its result."""
        while serial not in self.outcomes:
            self.hear()
        if isinstance(outcome := self.outcomes.pop(serial), NodeError):
            raise outcome
        pieces = sorted(self.data.pop(serial, []))
        return b"".join(piece for *_, piece in pieces) if pieces else outcome

    def call(self, name, *fields, raw=b""):
        return self.wait(self.post(name, *fields, raw=raw))

    def allocate(self, device, size):
        return (self.post("allocate", device, size, 0, 0), 0, size)

    def compile(self, device, source, entry):
        module = self.post("compile", device, [entry], source, "k.cu", [], [], [], 0, 0, "", 0)
        self.wait(module)
        return module

    def launch(self, device, module, threads, *arguments):
        """An argument is a buffer's ref, or the bytes of an integer."""
        described = [
            (ord("i"), 4, each) if isinstance(each, bytes) else (ord("p"), 3, each)
            for each in arguments
        ]
        shape = (1, 1, 1), (threads, 1, 1), 0, (1, 1, 1), 0, 0
        return self.post("launch", device, module, 0, shape, (0, 0, 0), described)

    def message(self, side, number, peer="", seconds=30, data=b""):
        return self.post(f"{side}_message", number, peer, timeout(seconds), data)

    def half(self, side, number, ref, peer="", seconds=30, route=0, manifest=b""):
        return self.post(side, number, peer, timeout(seconds), route, ref, manifest)
