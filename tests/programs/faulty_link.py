"""A TCP proxy that changes one byte of the first large payload that a caller sends."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


def forward(source, target, unspoiled=None):
    with suppress(OSError):
        while data := bytearray(source.recv(1 << 20)):
            middle = len(data) // 2
            # The header of a frame has zeros in a row, and the selftest's noise has none.
            is_payload = len(data) > 4096 and b"\0\0" not in data[middle - 64 : middle + 64]
            if unspoiled and is_payload and unspoiled.acquire(blocking=False):
                data[middle] ^= 1
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


@contextmanager
def faulty_link(address):
    """Gives the address to call in place of `address`."""
    url = urlsplit(address)
    unspoiled = threading.Lock()

    class Call(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((url.hostname, url.port)) as far:
                for end in (far, self.request):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                back = threading.Thread(target=forward, args=(far, self.request), daemon=True)
                back.start()
                forward(self.request, far, unspoiled)
                back.join()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Call) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"tcp://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
