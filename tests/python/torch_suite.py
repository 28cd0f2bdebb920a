"""Runs the distributed tests that come with PyTorch against a back end.

They choose by the back end's name what to run. So this gives them a name that also equals "gloo" or
"nccl", and a back end faces all that the one it is `--like` does, the checks of the profiler too.
"""

import argparse
import collections
import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import tempfile
import time
import traceback
import unittest
import warnings
from datetime import timedelta
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pattern", nargs="?", default="", help="a regular expression for test names")
parser.add_argument("--backend", default="peerlane")
parser.add_argument("--like", choices=["gloo", "nccl"], default="gloo")
parser.add_argument("--gpu", action="store_true", help="gives all ranks the first GPU")
parser.add_argument("--ranks", type=int, default=3)
parser.add_argument("--jobs", type=int, default=2, help="tests at a time")
parser.add_argument("--seconds", type=float, default=60, help="for each test")
options = parser.parse_args()

os.environ.update(BACKEND=options.like, WORLD_SIZE=str(options.ranks), INIT_METHOD="file://")
os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
if not options.gpu:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
arguments, sys.argv[1:] = sys.argv[1:], []

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.testing._internal import common_distributed as common  # noqa: E402

if options.ranks >= 3:  # This gate asks for eight ranks, and its tests use three.
    common.skip_if_small_worldsize = lambda test: test
if options.gpu:
    common.skip_if_no_gpu = lambda test: test
    common.init_multigpu_helper = lambda size, backend: dict.fromkeys(range(size), [0])

from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

sys.argv[1:] = arguments


class Name(str):
    __hash__ = str.__hash__

    def __eq__(self, other):
        return str(other) in (options.backend, options.like)

    def __ne__(self, other):
        return not self == other


suite.BACKEND = os.environ["BACKEND"] = Name(options.backend)
suite.PROFILING_SUPPORTED_BACKENDS.append(options.backend)
suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(options.backend)
SKIPS = {skip.exit_code: skip.message for skip in common.TEST_SKIPS.values()}

UNFIT = {
    # It pickles a DDP with a static graph while that trains, and then fails on Gloo too.
    "test_DistributedDataParallel",
    # It makes a group of NCCL's own, and looks for that group's events under this back end's name.
    "test_nccl_high_priority_stream",
}


class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    pass


def run_test(name, rank, folder):
    os.environ["TEMP_DIR"] = folder
    os.environ["INIT_METHOD"] = suite.INIT_METHOD = f"file://{folder}/second"
    case = Case(name)
    case.rank, case.file_name = rank, f"{folder}/first"
    timeout = timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, suite.default_pg_timeout))
    dist.init_process_group(options.backend, case.init_method, timeout, options.ranks, rank)
    assert dist.group.WORLD.name() == options.backend
    suite.Barrier.barrier_id = 0
    case._barrier(timeout=options.seconds)
    torch.manual_seed(0)
    try:
        getattr(case, name)()
        outcome = "passed", ""
    except unittest.SkipTest as skip:
        outcome = "skipped", str(skip)
    except SystemExit as leaving:
        outcome = "skipped", SKIPS[leaving.code]
    case._barrier(timeout=options.seconds)
    dist.destroy_process_group()
    return outcome


def serve(rank, pipe):
    warnings.simplefilter("ignore", FutureWarning)
    if options.gpu:
        torch.cuda.set_device(0)
    if options.like == "nccl":  # It lets ranks share a GPU only as if on different machines.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    while True:
        name, folder = pipe.recv()
        try:
            pipe.send(run_test(name, rank, folder))
        except BaseException:
            text = traceback.format_exc()
            lacks_gpu = options.gpu and "invalid device ordinal" in text
            pipe.send(("unfit", "It needs a second GPU") if lacks_gpu else ("failed", text))


class Team:
    """Ranks that run one test after another, until one of them fails."""

    def __init__(self):
        context = multiprocessing.get_context("spawn" if options.gpu else "fork")
        self.pipes, self.processes, self.name = [], [], None
        for rank in range(options.ranks):
            near, far = context.Pipe()
            self.pipes.append(near)
            self.processes.append(context.Process(target=serve, args=(rank, far), daemon=True))
            self.processes[-1].start()
            far.close()

    def start(self, name, folder):
        self.name, self.waiting = name, list(self.pipes)
        self.deadline = time.monotonic() + options.seconds
        for part in ("barrier", "test_dir"):
            Path(folder, part).mkdir(parents=True)
        for pipe in self.pipes:
            pipe.send((name, folder))

    def outcome(self):
        """None while the test runs."""
        for pipe in multiprocessing.connection.wait(self.waiting, 0.01):
            self.waiting.remove(pipe)
            try:
                outcome = pipe.recv()
            except (EOFError, ConnectionError):
                outcome = "failed", f"Rank {self.pipes.index(pipe)} has died"
            if outcome[0] in ("failed", "unfit") or not self.waiting:
                return outcome
        return ("failed", "It has timed out") if time.monotonic() > self.deadline else None

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()


def main(folder):
    names = [name for name in dir(Case) if name.startswith("test_")]
    names = [name for name in names if re.search(options.pattern, name)]
    queue = [name for name in names if not getattr(getattr(Case, name), "__unittest_skip__", False)]
    queue = [name for name in queue if not options.gpu or name not in UNFIT]
    counts = collections.Counter(skipped=len(names) - len(queue))
    queue.sort(key=lambda name: "barrier" in name)  # Those mostly sleep, so they start first.
    teams = [Team() for _ in range(options.jobs)]
    while queue or any(team.name for team in teams):
        for index, team in enumerate(teams):
            if team.name is None:
                if queue:
                    team.start(queue[-1], f"{folder}/{queue.pop()}")
            elif outcome := team.outcome():
                how, why = outcome
                counts["skipped" if how == "unfit" else how] += 1
                if how == "failed" or options.gpu:
                    print(f"{how} {team.name}: {why}", flush=True)
                team.name = None
                if how in ("failed", "unfit"):
                    team.kill()
                    teams[index] = Team()
    for team in teams:
        team.kill()
    summary = ", ".join(f"{counts[how]} {how}" for how in ("passed", "failed", "skipped"))
    print(f"{options.backend} with PyTorch {torch.__version__}: {summary}")
    sys.exit(counts["failed"] > 0 or counts["passed"] == 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(directory)
