"""PEERLANE_TRACE, start_trace and `peerlane trace`."""

import json
import resource
import subprocess
import unittest
from pathlib import Path

from scripting import BUILD, ENV, SIM, Case, peerlane
from timelines import Timeline, shift_clock

PARTNER, OWN_WORK = "waiting for partner", "waiting for earlier work"
PARTNERS_WORK = "waiting for partner's earlier work"


class Recording(Case):
    def setUp(self):
        super().setUp()
        self.file = self.folder / "run.pftrace"

    def summary(self, *files):
        return json.loads(peerlane("trace", *files, "--json"))


class OneRuntime(Recording):
    def test_each_kind_of_waiting_is_told_from_moving(self):
        a = self.start(PEERLANE_TRACE=self.file)
        a("receive 1 0", "launch 0", "send 2 0", "receive 2 4", "receive 3 5", "send 3 1", "get 4")
        a("send 1 6", "sync 0", "sync 1", "close")
        timeline = Timeline(self.file)
        for name, phases in {
            "receive 1": [PARTNER, "moving"],
            "send 1": ["moving"],
            "launch of bump": [OWN_WORK, "running"],
            "send 2": [PARTNER, OWN_WORK, "moving"],
            "receive 2": [PARTNERS_WORK, "moving"],
        }.items():
            self.assertEqual(timeline.one(name).phase_names(), phases, name)
        first, launch, late = map(timeline.one, ["receive 1", "launch of bump", "send 1"])
        self.assertEqual(first.phases[0].end, late.begin)
        self.assertEqual(launch.phases[1].begin, first.end)
        self.assertEqual(timeline.one("receive 2").phases[1].begin, launch.end)
        self.assertEqual(first.details, {"bytes": 4096, "route": "direct"})
        self.assertEqual(first.place[1:], ("device 0 (host)", "receives"))
        self.assertRegex(first.place[0], rf"^a \(pid {a.process.pid} on ")
        self.assertEqual(timeline.arrow_names(), [(f"send {n}", f"receive {n}") for n in (1, 2, 3)])
        self.assertIn(f"the timeline goes to '{self.file}'", self.logged())

        (summary,) = self.summary(self.file)
        self.assertEqual((summary["operations"], summary["unfinished"]), (7, 0))
        phases = [phase for each in timeline.operations for phase in each.phases]
        for name, total in summary["seconds"].items():
            spent = sum(phase.end - phase.begin for phase in phases if phase.name == name)
            self.assertAlmostEqual(total, spent / 1e9, 9, name)

    def test_a_failure_has_its_error_and_never_moves(self):
        a = self.start(PEERLANE_TRACE=self.file)
        a("receive 1 0", "fill 0", "cancel 0", "receive 2 1", "cancel 1", "send 3 1", "close")
        timeline = Timeline(self.file)
        self.assertEqual(timeline.one("receive 1").phase_names(), [PARTNER])
        self.assertIn("was cancelled", timeline.one("receive 1").details["error"])
        self.assertEqual(timeline.one("fill").phase_names(), [OWN_WORK, "moving"])
        self.assertIn("needs the result", timeline.one("send 3").details["error"])
        self.assertNotIn("moving", timeline.one("send 3").phase_names())

    def test_a_trace_begins_and_ends_amid_work(self):
        a = self.start()
        a("stop_trace", "receive 1 0", "receive 2 1", "fill 2")
        self.assertEqual(a("sync 1", f"start_trace {self.file}"), str(self.file))
        a("send 1 4", "get 0")
        second = Path(a(f"start_trace {self.file}"))
        a("send 2 5", "get 1", "stop_trace", "fill 3", "close")
        self.assertEqual(second.name, "run.1.pftrace")
        one, two = Timeline(self.file), Timeline(second)
        self.assertEqual(one.arrow_names(), [("send 1", "receive 1")])
        self.assertIsNone(one.one("receive 2").end)
        self.assertEqual(sorted(each.name for each in two.operations), ["receive 2", "send 2"])
        self.assertRegex(a.answer(f"start_trace {self.file}"), "^shutting_down")

    def test_a_stuck_process_that_is_killed_has_said_what_it_waits_for(self):
        a = self.start(PEERLANE_TRACE=self.file)
        a("receive 7 0", "fill 0")
        self.eventually(lambda: b"receive 7 on device 0" in self.file.read_bytes())
        a("receive 8 1", "send 8 4", "get 1")  # These go in ahead of the unfinished ones.
        self.eventually(lambda: b"last look" in self.file.read_bytes().partition(b"send 8")[2])
        a.kill()
        timeline = Timeline(self.file)
        stuck = timeline.one("receive 7")
        self.assertEqual((stuck.end, stuck.phase_names()), (None, [PARTNER]))
        self.assertEqual(stuck.details["waits for"], "a send of id 7")
        self.assertEqual(timeline.one("fill").phase_names(), [OWN_WORK])
        self.assertEqual(timeline.arrow_names(), [("send 8", "receive 8")])
        self.assertGreater(timeline.instants[-1].begin, timeline.one("send 8").end)
        self.assertIn("4 operations, 2 unfinished", peerlane("trace", self.file))

    def test_a_slow_disk_holds_up_nothing_and_what_is_left_out_is_counted(self):
        a = self.start(PEERLANE_TRACE=self.file)
        a("address", "stall 1", "flood 70000", "stall 0", "stop_trace")
        (summary,) = self.summary(self.file)
        self.assertLessEqual(summary["operations"], 2 * 65536)
        self.assertEqual(summary["operations"] + summary["left_out"], 140000)
        self.assertIn("some are left out", self.logged())

    def test_rows_are_used_again(self):
        self.start(PEERLANE_TRACE=self.file)(*["flood 20"] * 50, "close")
        self.assertEqual(len(Timeline(self.file).arrows), 1000)
        self.assertLessEqual(self.file.read_bytes().count(b"receives"), 20)

    def test_a_full_disk_ends_the_trace_and_not_the_work(self):
        a = self.start(PEERLANE_TRACE=self.file)
        a("address")
        resource.prlimit(a.process.pid, resource.RLIMIT_FSIZE, (10_000, 10_000))
        a(*["flood 1"] * 100)
        self.eventually(lambda: "the timeline ends there" in self.logged())
        a("flood 100")
        self.assertRegex(a.answer("stop_trace"), "^unavailable stop_trace: cannot write")
        merged = self.folder / "merged"
        peerlane("trace", self.file, "-o", merged)
        self.assertGreater(len(Timeline(merged).arrows), 5)

    def test_a_path_that_cannot_be_is_refused(self):
        a = self.start(PEERLANE_TRACE=self.file)
        self.assertRegex(a.answer(f"start_trace {self.folder}/no/file"), "^not_found .*no/file")
        for path in (self.folder, "/dev/null", ""):
            self.assertRegex(a.answer(f"start_trace {path}"), "^invalid_argument .*regular file")
        a("fill 0", "close")
        self.assertEqual([each.name for each in Timeline(self.file).operations], ["fill"])
        self.assertEqual(self.start(PEERLANE_TRACE=self.folder).process.wait(60), 1)
        self.assertIn("PEERLANE_TRACE: ", self.logged())

    def test_the_pipeline_example(self):
        kernel = Path(__file__).parents[2] / "tools/examples/pipeline/upper.cu"
        (self.folder / "in").write_bytes(bytes(3000))
        command = [BUILD / "examples/pipeline", "in", kernel, "out", "--chunk=1000"]
        command += ["--devices=host,host"]
        env = ENV | {"PEERLANE_TRACE": self.file.name}
        subprocess.run(command, cwd=self.folder, env=env, check=True, capture_output=True)
        steps = ["launch of transform", "read", "receive 1", "send 1", "write"]
        self.assertEqual(sorted(e.name for e in Timeline(self.file).operations), sorted(steps * 3))


class Ranks(Recording):
    def exchange(self, **options):
        """Both are given one file. Returns a's and b's."""
        a = self.start("a", PEERLANE_TRACE=self.file, **options)
        a("address")
        b = self.start("b", PEERLANE_TRACE=self.file, **options)
        self.connect(a, b)
        # The send of 1 waits for a receive from a itself, and that of 2 for nothing.
        b("receive 1 0 a", "send 2 1 a", "send_message 5 a")
        a("receive 9 0", "send 1 0 b", "receive 2 1 b", "get 2", "send_message 5 b")
        b("receive_message 5 a", "send_message 6 a")
        a("send 9 4", "get 1")
        b("get 0", "get 1", "stop_trace")
        a("stop_trace")
        return self.file, self.folder / "run.1.pftrace"

    def check_exchange(self, route, **options):
        merged = self.folder / "merged"
        summary = self.summary(*self.exchange(**options), "-o", merged)
        self.assertEqual([each["clock_shift_s"] for each in summary], [0, 0])
        timeline = Timeline(merged)
        arrows = [("send 1 to 'b'", "receive 1 from 'a'"), ("send 2 to 'a'", "receive 2 from 'b'")]
        self.assertEqual(timeline.arrow_names(), [*arrows, ("send 9", "receive 9")])
        send, receive = map(timeline.one, arrows[0])
        self.assertEqual(receive.phase_names(), [PARTNER, PARTNERS_WORK, "moving"])
        self.assertEqual(send.phase_names()[:2], [PARTNER, OWN_WORK])
        for half in (send, receive):
            self.assertGreaterEqual(half.phases[-1].begin, timeline.one("receive 9").end)
            self.assertEqual(half.details, {"bytes": 4096, "route": route})
        self.assertEqual((send.place[0][0], receive.place[0][0]), ("a", "b"))
        self.assertEqual(timeline.one("receive_message 5 from 'a'").place[1], "messages")

    def test_arrows_lead_from_rank_to_rank(self):
        self.check_exchange("ipc")

    def test_and_between_gpus(self):
        if not SIM:
            raise unittest.SkipTest("the simulated driver needs the CUDA headers")
        simulated = {"LD_LIBRARY_PATH": str(Path(SIM).parent), "PEERLANE_NVRTC": SIM}
        self.check_exchange("ipc", devices=["cuda:0"] * 2, PEERLANE_SIM_GPUS="1", **simulated)

    def test_a_clock_that_is_off_is_set_right(self):
        first, second = self.exchange()
        span = max(each.end for each in Timeline(first).operations)
        span -= min(each.begin for each in Timeline(first).operations)
        for seconds in (-5000, 10000):
            shift_clock(second, seconds * 10**9)
            merged = self.folder / f"merged{seconds}"
            shifts = [each["clock_shift_s"] for each in self.summary(first, second, "-o", merged)]
            self.assertEqual(shifts[0], 0)
            self.assertAlmostEqual(shifts[1], 5000 if seconds < 0 else -5000, delta=span / 1e9)
            self.assertEqual(len(Timeline(merged).arrows), 3)
            self.assertEqual([each["clock_shift_s"] for each in self.summary(merged)], [0, 0])

    def test_runtimes_that_start_together_share_no_file(self):
        self.file.write_text("mine")
        runtimes = [self.start(f"r{i}", PEERLANE_TRACE=self.file) for i in range(4)]
        for runtime in runtimes:
            runtime("fill 0", "close")
        self.assertEqual(self.file.read_text(), "mine")
        summary = self.summary(*self.folder.glob("run.*.pftrace"))
        found = sorted((each["runtime"][:2], each["operations"]) for each in summary)
        self.assertEqual(found, [(f"r{i}", 1) for i in range(4)])

    def test_merging_refuses_bad_input_and_overwrites_nothing(self):
        self.start(PEERLANE_TRACE=self.file)("flood 3", "close")
        whole, other, merged = self.file.read_bytes(), self.folder / "other", self.folder / "merged"
        self.assertIn("File exists", peerlane("trace", self.file, "-o", self.file, status=2))
        self.assertIn("same timeline", peerlane("trace", self.file, self.file, status=2))
        self.assertIn("no file", peerlane("trace", self.folder, status=2))
        for contents, words in [
            (b"", "no timeline"),
            (b'{"traceEvents": []}', "no timeline"),
            (b"\n\x02\x50\x01", "no timeline"),
            (whole + b"\n\x02\x50\x01", "of no timeline"),
            (whole + b"\n\x02\x5a\x7f", "damaged after"),
        ]:
            other.write_bytes(contents)
            self.assertIn(words, peerlane("trace", other, "-o", merged, status=2))
        self.assertEqual((self.file.read_bytes(), merged.exists()), (whole, False))
        other.write_bytes(whole[:-5])
        self.assertIn("6 operations, 1 unfinished", peerlane("trace", other))
