"""Measures what idle ipc peers cost a runtime on a host device, and checks every byte.

The work is a round trip of 4 KiB with one peer, while the others only keep their connections.
Each peer takes two descriptors here, and some threads in the process that holds the idle ones.
"""

import argparse
import contextlib
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path

import peerlane as pl

BYTES = 4096
PEERS_PER_PROCESS = 64


def echo(address: str) -> None:
    rt = pl.Runtime(["host"], name="echo")
    rt.add_peer("hub", address)
    device = rt.device(0)
    buffer = device.allocate(BYTES)
    with contextlib.suppress(pl.PeerLost, pl.DependencyFailed):
        while True:
            device.receive(1, buffer, peer="hub")
            device.send(2, buffer, peer="hub").get()


def idle(address: str, numbers: range) -> None:
    runtimes = [pl.Runtime(["host"], name=f"idle {number}") for number in numbers]
    for rt in runtimes:
        rt.add_peer("hub", address)
        rt.send_message(1, bytes(1 << 20), peer="hub").get()  # So that it is not merely unused.
    time.sleep(3600)


def round_trip_micros(device: pl.Device, seconds: float) -> float:
    data = os.urandom(BYTES)
    there, back = device.allocate(BYTES), device.allocate(BYTES)
    device.write(there, data)
    times = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        device.send(1, there, peer="echo")
        device.receive(2, back, peer="echo").get()
        times.append(time.perf_counter() - start)
    if bytes(device.read(back).get()) != data:
        raise SystemExit("wrong bytes")
    return statistics.median(times) * 1e6


def holdings() -> tuple[int, int]:
    """This process's descriptors, and its resident KiB."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return len(os.listdir("/proc/self/fd")), pages * resource.getpagesize() >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=int, default=1024)
    parser.add_argument("--seconds", type=float, default=2, help="for each row")
    options = parser.parse_args()
    if options.peers < 2:
        parser.error("give 2 peers or more")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    processes = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        pl.Runtime(["host"], name="hub", listen=f"unix:{folder}/hub") as rt,
    ):
        processes.Process(target=echo, args=(rt.address(),), daemon=True).start()
        rt.add_peer("echo")
        alone = round_trip_micros(rt.device(0), options.seconds)
        before = holdings()
        others = range(options.peers - 1)
        for first in others[::PEERS_PER_PROCESS]:
            numbers = others[first : first + PEERS_PER_PROCESS]
            processes.Process(target=idle, args=(rt.address(), numbers), daemon=True).start()
            for _ in numbers:
                rt.receive_message(1, peer=pl.any_peer, timeout=60).get()
        time.sleep(5)  # A channel gives back its pages after two heartbeats.
        after = holdings()
        among = round_trip_micros(rt.device(0), options.seconds)
    descriptors, kib = ((after[i] - before[i]) / len(others) for i in range(2))
    print(f"a round trip: {alone:.1f} us with 1 peer, {among:.1f} us with {options.peers}")
    print(f"an idle peer: {descriptors:.1f} descriptors, {kib:.0f} KiB")


if __name__ == "__main__":
    main()
