#!/usr/bin/env python3
"""Runs `peerlane bench` between two network namespaces, over a link with delay, loss and a rate.

    tools/bench/shaped_link.py build/peerlane --round-trip 10 --rate 200 -- small --sizes 4K,1M

The link is a pair of TUN devices, whose packets this program carries, so the kernel's TCP meets
real delay and loss, and netem is not needed. Each row says how much of the rate its payload fills.
The exit status is 77 where the namespaces cannot be made.
"""

import argparse
import collections
import fcntl
import json
import os
import random
import secrets
import select
import struct
import subprocess
import sys
import time

SKIPPED = 77
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
MTU = 9000
ADDRESS = "tcp://192.0.2.1:7000"


class Direction:
    """A queue that drops at its tail, a wire of some rate, and then the delay."""

    def __init__(self, source: int, target: int, options: argparse.Namespace) -> None:
        self.source, self.target, self.options = source, target, options
        self.packets: collections.deque[tuple[float, bytes]] = collections.deque()
        self.busy_until = 0.0
        self.lost = 0

    def take(self) -> None:
        packet, now = os.read(self.source, MTU), time.monotonic()
        round_trip = self.options.round_trip / 1000
        is_full = self.busy_until - now > max(2 * round_trip, 0.005)
        if is_full or random.random() < self.options.loss / 100:
            self.lost += 1
            return
        self.busy_until = max(self.busy_until, now) + 8 * len(packet) / (self.options.rate * 1e6)
        self.packets.append((self.busy_until + round_trip / 2, packet))

    def deliver(self) -> float:
        """Returns how long it may sleep."""
        while self.packets and self.packets[0][0] <= time.monotonic():
            os.write(self.target, self.packets.popleft()[1])
        return max(self.packets[0][0] - time.monotonic(), 0) if self.packets else 0.05


def open_tun(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    return device


def run(options: argparse.Namespace, far: int) -> int:
    there = ["nsenter", "-t", str(far), "-n"]
    near_end, far_end = open_tun("near"), open_tun("far")
    for command in (
        ["ip", "link", "set", "lo", "up"],
        ["ip", "link", "set", "far", "netns", str(far)],
        ["ip", "address", "add", "192.0.2.1/24", "dev", "near"],
        ["ip", "link", "set", "near", "mtu", str(MTU), "up"],
        [*there, "ip", "address", "add", "192.0.2.2/24", "dev", "far"],
        [*there, "ip", "link", "set", "far", "mtu", str(MTU), "up"],
    ):
        subprocess.run(command, check=True)

    os.environ["PEERLANE_SECRET"] = secrets.token_hex()
    bench = [options.program, "bench", *options.bench]
    both = [Direction(near_end, far_end, options), Direction(far_end, near_end, options)]
    with (
        subprocess.Popen([*bench, "--json", "--listen", ADDRESS], stdout=subprocess.PIPE) as sender,
        subprocess.Popen([*there, *bench, "--connect", ADDRESS]) as receiver,
    ):
        while sender.poll() is None or receiver.poll() is None:
            if sender.returncode or receiver.returncode:
                sender.kill()
                receiver.kill()
                return 1
            pause = min(each.deliver() for each in both)
            ready = select.select([near_end, far_end], [], [], pause)[0]
            for each in both:
                if each.source in ready:
                    each.take()
        output = sender.communicate()[0]
    if sender.returncode or receiver.returncode:
        return 1
    for row in json.loads(output)["results"]:
        fill = 8 * row["bytes"] / row["p50_us"] / options.rate
        work = f"{row['case']} of {row['bytes']} bytes"
        print(f"{work}: {row['p50_us']:.1f} us, {fill:.1%} of the link")
    print(f"{sum(each.lost for each in both)} packets were lost")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("program", help="the path of peerlane")
    parser.add_argument("--round-trip", type=float, default=10, help="in ms")
    parser.add_argument("--loss", type=float, default=0, help="in percent of the packets")
    parser.add_argument("--rate", type=float, default=200, help="in Mbit/s, each way")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("bench", nargs="+", help="after --, the arguments of `peerlane bench`")
    options = parser.parse_intermixed_args()
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if not options.inside:
        trial = ["unshare", "-rn", "ip", "tuntap", "add", "mode", "tun"]
        if subprocess.run(trial, capture_output=True, check=False).returncode != 0:
            print("SKIPPED: network namespaces with TUN devices cannot be made")
            return SKIPPED
        again = [sys.executable, __file__, "--inside", *sys.argv[1:]]
        os.execvp("unshare", ["unshare", "-rn", *again])
    # It speaks once it has its namespace, and ends with its input.
    holder = ["unshare", "-n", "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as far:
        assert far.stdout is not None
        far.stdout.readline()
        return run(options, far.pid)


if __name__ == "__main__":
    sys.exit(main())
