"""Prefillers and decoders without vLLM, on caches laid out as vLLM's are."""

import dataclasses
import itertools

import torch

from peerlane.vllm._borrower import Borrower
from peerlane.vllm._cache import Cache, LayerSpec, layers_of
from peerlane.vllm._lender import Lender
from peerlane.vllm._loader import Loader
from peerlane.vllm._options import Network
from peerlane.vllm._pages import Shard
from peerlane.vllm._tickets import Ticket
from waiting import until

SECRET = b"a secret of these tests"
NETWORK = Network(SECRET)
PAGE_TOKENS, CONTENT, LEASE = 4, 16, 30
EMPTY = -1
THEIRS, OURS = [[7, 2, 3, 11]], [[1, 9, 4, 5]]


@dataclasses.dataclass(frozen=True)
class Model:
    """`layout` orders layers, blocks, heads, tokens and content, as in vLLM's KVCacheLayout."""

    tp: int = 1
    pp: int = 1
    heads: int = 4
    pages: int = 12
    layout: str = "LBHNC"
    kernel_blocks: int = 1
    groups: tuple = (0, 0, 0, 0)  # Of each layer.
    splits: bool = True
    name: str = "model"
    dtype: torch.dtype = torch.int32


class Rank:
    def __init__(self, model, stage, rank, device="cpu"):
        self.model = model
        count = max(1, model.heads // model.tp)
        first = rank * model.heads // model.tp
        self.heads = slice(first, first + count)
        share = len(model.groups) // model.pp
        self.layers = range(stage * share, (stage + 1) * share)
        sizes = {
            "L": share,
            "B": model.pages * model.kernel_blocks,
            "H": count,
            "N": PAGE_TOKENS // model.kernel_blocks,
            "C": CONTENT,
        }
        shape = [sizes[axis] for axis in model.layout]
        self.memory = torch.full(shape, EMPTY, dtype=model.dtype, device=device)
        views = self.memory.permute([model.layout.index(axis) for axis in "LBHNC"])
        self.tensors = {f"layer.{it}": view for it, view in zip(self.layers, views, strict=True)}
        specs = {f"layer.{it}": LayerSpec(model.groups[it], {}, model.splits) for it in self.layers}
        layers = layers_of(self.tensors, specs, model.pages)
        self.shard = Shard({"model": model.name}, rank, model.tp, layers)

    def compute(self, tables, first=0):
        """Writes numbers that are unique to the layer, place in the prompt, head and token."""
        blocks = self.model.kernel_blocks
        for layer, tensor in zip(self.layers, self.tensors.values(), strict=True):
            for place, page in enumerate(tables[self.model.groups[layer]]):
                if page and place >= first:
                    values = torch.arange(self.model.heads * PAGE_TOKENS * CONTENT)
                    values = values.view(self.model.heads, blocks, -1, CONTENT)[self.heads]
                    values = values.transpose(0, 1) + (layer * 100 + place) * 10_000
                    tensor[page * blocks : (page + 1) * blocks] = values.to(tensor)


def ranks_of(model, device="cpu"):
    places = itertools.product(range(model.pp), range(model.tp))
    return [Rank(model, stage, rank, device) for stage, rank in places]


class Prefiller:
    def __init__(self, model, device="cpu", network=NETWORK):
        self.now, self.ended, self.expired = 0.0, [], 0
        self.ranks = ranks_of(model, device)
        self.caches = [Cache(it.tensors, it.shard, network, lends=True) for it in self.ranks]
        shards = [cache.shard for cache in self.caches]
        self.lender = Lender(network, shards, model.pages, LEASE, lambda: self.now)

    def prefill(self, request, tables):
        for rank, cache in zip(self.ranks, self.caches, strict=True):
            rank.compute(tables)
            cache.finish_writes()
        tokens = len(tables[0]) * PAGE_TOKENS - 1
        return Ticket(self.lender.lend(request), "prompt", tokens, tables, []).sign(SECRET)

    def step(self):
        ended, expired = self.lender.take_ended()
        self.ended += ended
        self.expired += expired
        return self.ended

    def close(self):
        self.lender.close()
        for cache in self.caches:
            cache.runtime.close()


class Decoder:
    def __init__(self, model, device="cpu", network=NETWORK, timeout=30, within=None):
        """If it is `within` a prefiller, the two are one engine with the role kv_both."""
        self.now, self.model = 0.0, model
        self.screen = lambda orders: orders
        if within:
            self.ranks, self.caches = within.ranks, within.caches
        else:
            self.ranks = ranks_of(model, device)
            self.caches = [Cache(it.tensors, it.shard, network, lends=False) for it in self.ranks]
        self.loaders = [Loader(it, timeout, speaks=i == 0) for i, it in enumerate(self.caches)]
        self.borrower = Borrower(SECRET, [PAGE_TOKENS] * len(set(model.groups)), lambda: self.now)

    def step(self):
        orders = self.screen(self.borrower.take_orders())
        for loader in self.loaders:
            loader.submit(orders)

    def start(self, request, ticket, tables, cached_pages=0, prompt="prompt"):
        self.borrower.add(request, ticket, prompt, len(tables[0]) * PAGE_TOKENS - 1)
        tokens = self.borrower.offer(request, cached_pages * PAGE_TOKENS)
        self.borrower.start(request, tokens, tables)
        self.step()

    def finish(self, request):
        """Each rank's outcome."""
        outcomes = [one for it in self.loaders for one in until(it.take_outcomes)]
        assert [outcome.request for outcome in outcomes] == [request] * len(self.ranks)
        self.borrower.end(request)
        self.step()
        return outcomes

    def load(self, ticket, tables, **options):
        """The distinct failures of the ranks."""
        self.start("request", ticket, tables, **options)
        return "\n".join({outcome.failure for outcome in self.finish("request")})

    def holds(self, tables, first=0):
        """Whether those pages are right, and all others untouched."""
        expected = ranks_of(self.model)
        for rank in expected:
            rank.compute(tables, first)
        pairs = zip(self.ranks, expected, strict=True)
        return all(torch.equal(rank.memory.cpu(), other.memory) for rank, other in pairs)

    def close(self):
        while self.loaders:
            self.loaders.pop().close()
        for cache in self.caches:
            cache.runtime.close()
