"""Trainers and workers of a WeightSync, each a runtime and a thread."""

from concurrent.futures import ThreadPoolExecutor

import torch

import peerlane as pl
from peerlane.torch import WeightSync
from weights import fill, shard, wrong_names

WHERE = "cuda:0" if torch.cuda.is_available() else "cpu"


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=WHERE)


class Job:
    def __init__(self, stack, folder):
        self.stack, self.folder, self.limits = stack, folder, {}
        self.start = stack.enter_context(ThreadPoolExecutor(8)).submit
        self.runtimes, self.trainers = {}, []

    def runtime(self, name):
        if name not in self.runtimes:
            made = pl.Runtime(
                [WHERE.replace("cpu", "host")],
                name=name,
                listen=f"unix:{self.folder}/{name}",
                limits=self.limits,
            )
            self.runtimes[name] = self.stack.enter_context(made)
        return self.runtimes[name]

    def trainer(self, weights, rank="t0", **options):
        self.trainers += [rank] * (rank not in self.trainers)
        options = {"timeout": 60} | options
        return self.stack.enter_context(WeightSync(self.runtime(rank), weights, **options))

    def worker(self, weights, rank="w0", **options):
        runtime = self.runtime(rank)
        for trainer in set(self.trainers) - {rank}:
            runtime.add_peer(trainer, f"unix:{self.folder}/{trainer}")
        options = {"timeout": 60, "trainers": self.trainers} | options
        return self.stack.enter_context(WeightSync(runtime, weights, **options))

    def sync(self, version, trainers, workers, **options):
        """Each is a sync and its weights. Returns the trainers' deliveries."""
        sends = [self.start(s.send, version, w, **options) for s, w in trainers]
        receives = [self.start(s.receive, w) for s, w in workers]
        assert [each.result() for each in receives] == [version] * len(workers)
        assert all(sync.version == version for sync, _ in workers)
        return [each.result() for each in sends]

    def step(self, version, trainers, workers, dtype=None, **options):
        for _, weights in trainers:
            fill(weights, version)
        deliveries = self.sync(version, trainers, workers, **options)
        assert [wrong_names(weights, version, dtype) for _, weights in workers] == [[]] * len(
            workers
        )
        return deliveries

    def halves(self, **options):
        """Two trainers, each with half of a matrix."""
        weights = [{"w": shard((8, 4), 0, rank, 2, WHERE)} for rank in range(2)]
        return [(self.trainer(w, f"t{n}", **options), w) for n, w in enumerate(weights)]

    def whole(self, rank="w0", **options):
        weights = {"w": zeros(8, 4)}
        return self.worker(weights, rank, **options), weights
