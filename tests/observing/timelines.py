"""Reads a timeline as Perfetto's protos describe it, with none of peerlane's code.

If PEERLANE_TRACE_PROCESSOR names Perfetto's trace_processor_shell, that reads each file too, and
must find the same slices and arrows, and no error.
"""

import csv
import os
import subprocess
from collections import defaultdict
from dataclasses import dataclass, field


def varint(data, at):
    value = shift = 0
    while data[at] >= 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1


def fields(data):
    """The values of each field's number. A field that is cut off raises IndexError."""
    found, at = defaultdict(list), 0
    while at < len(data):
        key, at = varint(data, at)
        value, at = (8, at) if key % 8 == 1 else varint(data, at)
        if key % 8 != 0:
            if at + value > len(data):
                raise IndexError(at)
            value, at = data[at : at + value], at + value
        found[key // 8].append(value)
    return found


@dataclass
class Slice:
    name: str
    place: tuple[str, ...]  # The names of its runtime, its device and its group of rows.
    begin: int
    details: dict[str, object]
    end: int | None = None
    phases: list["Slice"] = field(default_factory=list)

    def phase_names(self):
        return [phase.name for phase in self.phases]


class Timeline:
    def __init__(self, path):
        self.operations, self.instants, self.arrows = [], [], []
        self._names, self._tracks, events = {}, {}, []
        for packet in map(fields, fields(path.read_bytes())[1]):
            for interned in map(fields, packet[12]):
                for kind in (2, 3):
                    for entry in map(fields, interned[kind]):
                        self._names[packet[10][0], kind, entry[1][0]] = entry[2][0].decode()
            for track in map(fields, packet[60]):
                above = self._tracks[track[5][0]] if track[5] else ()
                self._tracks[track[1][0]] = (*above, track[2][0].decode())
            events += [(packet[8][0], packet[10][0], fields(each)) for each in packet[11]]
        self._stacks, self._flows = defaultdict(list), {}
        for event in sorted(events, key=lambda event: event[0]):
            self._take(*event)
        if program := os.environ.get("PEERLANE_TRACE_PROCESSOR"):
            self._compare_with(program, path)

    def _take(self, time, sequence, event):
        kind, stack = event[9][0], self._stacks[event[11][0]]
        if kind == 2:
            stack.pop().end = time
            return
        name = event[23][0].decode() if event[23] else self._names[sequence, 2, event[10][0]]
        details = {
            self._names[sequence, 3, each[1][0]]: each[3][0] if each[3] else each[6][0].decode()
            for each in map(fields, event[4])
        }
        new = Slice(name, self._tracks[event[11][0]], time, details)
        if kind == 3:
            self.instants.append(new)
            return
        assert len(stack) == (0 if event[23] else 1), f"{name} overlaps {stack}"
        (stack[0].phases if stack else self.operations).append(new)
        stack.append(new)
        self._flows.update(dict.fromkeys(event[47], new))
        self.arrows += [(self._flows.pop(id), stack[0]) for id in event[48] if id in self._flows]

    def one(self, name):
        (found,) = (each for each in self.operations if each.name == name)
        return found

    def arrow_names(self):
        return sorted((send.name, receive.name) for send, receive in self.arrows)

    def _compare_with(self, program, path):
        def rows(query):
            command = [program, "--query-file", "/dev/stdin", path]
            text = subprocess.run(command, input=query, capture_output=True, text=True, check=True)
            return sorted(map(tuple, filter(None, csv.reader(text.stdout.strip().split("\n")[1:]))))

        assert rows("select name from stats where severity != 'info' and value > 0") == []
        own = [(each, "0") for each in self.operations]
        own += [(phase, "1") for each in self.operations for phase in each.phases]
        assert rows("select name, ts, dur, depth from slice where dur != 0") == sorted(
            (each.name, str(each.begin), str(each.end - each.begin if each.end else -1), depth)
            for each, depth in own
            if each.end != each.begin
        )
        assert self.arrow_names() == rows(
            """select send.name, receive.name from flow
               join slice send on send.id = slice_out join slice moving on moving.id = slice_in
               join slice receive on receive.id = moving.parent_id"""
        )


def shift_clock(path, nanoseconds):
    """As if it had been written on a machine whose clock is off by so much."""

    def encoded(value):
        return (
            bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + encoded(value >> 7)
        )

    packets = []
    for packet in fields(path.read_bytes())[1]:
        if packet[0] == 8 * 8:
            time, at = varint(packet, 1)
            packet = packet[:1] + encoded(time + nanoseconds) + packet[at:]
        packets.append(b"\n" + encoded(len(packet)) + packet)
    path.write_bytes(b"".join(packets))
