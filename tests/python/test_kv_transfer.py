"""peerlane.vllm without vLLM: its tickets, leases and loads.

tests/vllm runs the connector in real engines.
"""

import contextlib
import dataclasses
import itertools
import multiprocessing
import os
import signal

import pytest
import torch

import peerlane as pl
from kv_engines import (
    EMPTY,
    LEASE,
    OURS,
    PAGE_TOKENS,
    SECRET,
    THEIRS,
    Decoder,
    Model,
    Prefiller,
    ranks_of,
)
from peerlane.vllm import _loader, _pages
from peerlane.vllm._borrower import Borrower
from peerlane.vllm._lender import MAX_TERMS, Lender
from peerlane.vllm._options import Network
from peerlane.vllm._tickets import Lease, Ticket
from waiting import until


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def start(kind, model=None, *arguments, **options):
            engine = kind(model or Model(), *arguments, **options)
            return stack.enter_context(contextlib.closing(engine))

        yield start


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("needs_gpu")
    return request.param


LAYOUTS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_rank_gets_its_heads_whatever_the_two_splits(layout):
    """Applies the plans by hand, which is quick enough for every combination."""
    splits = [(4, 2, [1, 2, 4, 8]), (1, 2, [1, 2, 3]), (6, 1, [2, 3]), (2, 1, [4, 6])]
    for heads, blocks, sizes in splits:
        model = Model(heads=heads, layout=layout, groups=(0, 0), kernel_blocks=blocks)
        for their_tp, our_tp in itertools.product(sizes, sizes):
            theirs = ranks_of(dataclasses.replace(model, tp=their_tp))
            shards = [dataclasses.replace(it.shard, peer=i) for i, it in enumerate(theirs)]
            for rank in theirs:
                rank.compute([[7, 2]])
            for rank in ranks_of(dataclasses.replace(model, tp=our_tp, pages=5)):
                to = rank.memory.numpy().reshape(-1).view("uint8")
                for plan in _pages.plan(rank.shard, shards, spread=our_tp):
                    source = theirs[plan.peer].memory.numpy().reshape(-1).view("uint8")
                    for there, here, size in plan.pieces([[7, 2]], [(0, [4, 1])]).T.tolist():
                        to[here : here + size] = source[there : there + size]
                loaded = rank.memory.clone()
                rank.memory.fill_(EMPTY)
                rank.compute([[4, 1]])
                assert torch.equal(loaded, rank.memory), (heads, their_tp, our_tp)


@pytest.mark.parametrize(
    "theirs, ours, gets",
    [
        ({}, {"pages": 10}, 1),
        ({"tp": 2}, {}, 2),
        ({"layout": "LBNHC"}, {"layout": "LBNHC", "tp": 2}, 1),
        ({"layout": "BLHNC", "tp": 2}, {"layout": "BLHNC"}, 2),
        ({"heads": 1, "tp": 2, "kernel_blocks": 2}, {"heads": 1, "kernel_blocks": 2}, 1),
        ({"pp": 2}, {"tp": 2}, 2),
        ({"dtype": torch.float64}, {"dtype": torch.float64, "pp": 2}, 1),
    ],
    ids=str,
)
def test_a_load_is_one_get_for_each_pair_of_ranks(start, device, theirs, ours, gets):
    prefiller = start(Prefiller, Model(**theirs), device)
    decoder = start(Decoder, Model(**ours), device)
    decoder.start("request", prefiller.prefill("lent", THEIRS), OURS)
    assert {(it.failure, it.gets) for it in decoder.finish("request")} == {("", gets)}
    assert decoder.holds(OURS)
    assert until(prefiller.step) == ["lent"] and prefiller.expired == 0


def test_an_engine_decodes_its_own_prefill_also_in_pages_whose_load_has_failed(start, device):
    prefiller = start(Prefiller, Model(tp=2), device)
    decoder = start(Decoder, Model(tp=2), within=prefiller)
    for cache in decoder.caches:
        with pytest.raises(pl.Timeout):  # It marks the whole cache.
            cache.buffer.device().receive(1, cache.buffer, timeout=0).get()
    assert decoder.load(prefiller.prefill("lent", THEIRS), OURS) == ""
    for rank in decoder.ranks:
        rank.memory[:, THEIRS[0]] = EMPTY
    assert decoder.holds(OURS)
    assert until(prefiller.step) == ["lent"]


def test_a_load_of_very_many_pieces_is_split(start, monkeypatch):
    monkeypatch.setattr(_loader, "_MAX_PIECES", 5)
    prefiller, decoder = start(Prefiller), start(Decoder)
    decoder.start("request", prefiller.prefill("lent", THEIRS), OURS)
    assert decoder.finish("request")[0].gets == 4
    assert decoder.holds(OURS)


def test_a_load_over_tls(start):
    prefiller = start(Prefiller, network=Network(SECRET, tls=True))
    ticket = prefiller.prefill("lent", THEIRS)
    decoder = start(Decoder, network=Network(SECRET, tls=True))
    assert decoder.load(ticket, OURS) == "" and decoder.holds(OURS)
    assert "cannot be reached" in start(Decoder, timeout=0.1).load(ticket, OURS)


def test_cached_pages_and_those_outside_a_window_are_left_alone(start, device):
    model = Model(groups=(0, 1, 0, 1))
    prefiller, decoder = start(Prefiller, model, device), start(Decoder, model, device)
    ours = [[1, 9, 4, 5], [0, 0, 2, 3]]
    ticket = prefiller.prefill("lent", [[7, 2, 3, 11], [0, 0, 0, 5]])
    assert "left its attention window" in decoder.load(ticket, ours)
    ticket = prefiller.prefill("lent", [[7, 2, 3, 11], [0, 8, 4, 5]])
    assert decoder.load(ticket, ours, cached_pages=1) == ""
    assert decoder.holds(ours, first=1)


def test_a_load_comes_after_the_work_that_last_wrote_its_pages(start, needs_gpu):
    prefiller, decoder = start(Prefiller, Model(), "cuda"), start(Decoder, Model(), "cuda")
    assert decoder.load(prefiller.prefill("first", THEIRS), OURS) == ""
    ticket = prefiller.prefill("second", THEIRS)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 29)
        decoder.ranks[0].memory.fill_(EMPTY)
        assert decoder.load(ticket, OURS) == ""
    torch.cuda.synchronize()
    assert decoder.holds(OURS)


def test_a_prefiller_can_wait_for_its_late_writes(start, needs_gpu):
    prefiller, decoder = start(Prefiller, Model(), "cuda"), start(Decoder, Model(), "cuda")
    assert decoder.load(prefiller.prefill("first", THEIRS), OURS) == ""
    ticket, memory = prefiller.prefill("second", THEIRS), prefiller.ranks[0].memory
    right = memory.clone()
    memory.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 29)
        memory.copy_(right)
        prefiller.caches[0].finish_writes()
    assert decoder.load(ticket, OURS) == ""
    assert decoder.holds(OURS)


@pytest.mark.parametrize(
    "theirs, ours, message",
    [
        ({}, {"name": "other"}, "model is 'model' at the prefiller and 'other' here"),
        ({}, {"dtype": torch.float32}, "dtype of layer 'layer.0' is 'torch.int32' at the pre"),
        ({}, {"kernel_blocks": 2}, "kernel block size of layer 'layer.0' is 4 at the prefiller"),
        ({}, {"groups": (0,) * 5}, "the prefiller has no layer 'layer.4'"),
        ({}, {"heads": 2}, "4 KV heads on each of 1 ranks, and the decoder 2 on each of 1"),
        ({"tp": 2}, {"splits": False}, "layer 'layer.0' cannot be split anew"),
    ],
    ids=str,
)
def test_a_mismatch_is_refused_by_name_and_ends_the_lease(start, theirs, ours, message):
    prefiller, decoder = start(Prefiller, Model(**theirs)), start(Decoder, Model(**ours))
    assert message in decoder.load(prefiller.prefill("lent", THEIRS), OURS)
    assert decoder.holds([[]])
    assert until(prefiller.step) == ["lent"]


@pytest.mark.parametrize("reuses_slot", [False, True])
def test_a_load_counts_only_if_its_lease_held_until_it_landed(start, monkeypatch, reuses_slot):
    prefiller, decoder = start(Prefiller), start(Decoder)
    ticket, pieces = prefiller.prefill("lent", THEIRS), _pages.Plan.pieces

    def expire_and_reuse(*arguments):
        prefiller.now += 2 * LEASE * MAX_TERMS
        prefiller.step()
        prefiller.ranks[0].compute([THEIRS[0][::-1]])
        if reuses_slot:
            assert prefiller.lender.lend("next").slot == Ticket.verify(ticket, SECRET).lease.slot
        return pieces(*arguments)

    monkeypatch.setattr(_pages.Plan, "pieces", expire_and_reuse)
    assert decoder.load(ticket, OURS) == "its lease had ended when the pages landed"
    assert (prefiller.ended, prefiller.expired) == (["lent"], 1)


def test_a_waiting_decoder_renews_its_lease_but_not_for_ever(start):
    prefiller, decoder = start(Prefiller), start(Decoder)
    decoder.borrower.add("request", prefiller.prefill("renewed", THEIRS), "prompt", 15)
    prefiller.prefill("forgotten", THEIRS)
    for _ in range(2 * MAX_TERMS):
        assert prefiller.ended == ["forgotten"] * (prefiller.now >= LEASE)
        decoder.step()
        until(lambda: prefiller.lender._notices)
        prefiller.now += LEASE / 2
        decoder.now += LEASE / 2
        prefiller.step()
    assert prefiller.ended == ["forgotten", "renewed"]


def test_the_last_request_that_shares_a_ticket_ends_its_lease():
    lease, borrower = Lease("prefiller", "", 0, 1, LEASE), Borrower(SECRET, [PAGE_TOKENS])
    for request in "abc":
        borrower.add(request, Ticket(lease, "prompt", 15, THEIRS, []).sign(SECRET), "prompt", 15)
    borrower.abort("a")
    borrower.start("b", 0, OURS)  # Its prefix cache had it all.
    borrower.start("c", borrower.offer("c", 0), OURS)
    assert borrower.offer("c", 0) == 0
    orders = borrower.take_orders()
    assert ([it.request for it in orders.loads], orders.aborted, orders.released) == (["c"], [], [])
    borrower.abort("c")
    borrower.end("c")
    orders = borrower.take_orders()
    assert (orders.aborted, orders.released) == (["c"], [lease])
    assert not borrower.take_orders()


def test_a_decoder_connects_nowhere_for_a_ticket_that_it_cannot_trust(start):
    prefiller, decoder = start(Prefiller), start(Decoder)
    good = prefiller.prefill("lent", THEIRS)
    other = dataclasses.replace(Ticket.verify(good, SECRET), pages=[[1, 2, 3, 4]])
    spliced = good.rsplit(".", 1)[0] + "." + other.sign(SECRET).rsplit(".", 1)[1]
    for ticket, message in [
        *((junk, "has no ticket") for junk in (None, 7, {}, [good], "", "1.é.", good + ".")),
        ("0" + good, "another release"),
        (spliced, "was changed"),
        (other.sign(b"another secret"), "another secret"),
    ]:
        assert message in decoder.load(ticket, OURS)
    assert decoder.caches[0].runtime.peers() == []
    assert "another prompt" in decoder.load(good, OURS, prompt="another")
    assert decoder.holds([[]])
    assert until(prefiller.step) == ["lent"]


def test_decoders_and_prefillers_come_and_go(start):
    prefiller, first = start(Prefiller), start(Decoder)
    assert first.load(prefiller.prefill("a", THEIRS), OURS) == ""
    ticket = prefiller.prefill("b", THEIRS)
    first.borrower.add("request", ticket, "prompt", 15)
    first.step()
    first.close()
    second = start(Decoder, timeout=0.5)
    assert second.load(ticket, OURS) == "" and second.holds(OURS)

    stale, port = prefiller.prefill("c", THEIRS), int(prefiller.lender.address.split(":")[-1])
    prefiller.close()
    until(lambda: not second.caches[0].runtime.peers())
    successor = start(Prefiller)
    successor.lender.close()
    shards = [successor.caches[0].shard]
    successor.lender = Lender(Network(SECRET, port=port), shards, 12, LEASE)
    fresh = successor.prefill("d", [[1, 2, 3, 4]])
    assert "cannot be reached" in second.load(stale, OURS)
    assert second.load(fresh, OURS) == "" and second.holds(OURS)


def lend_five(device, pipe):
    engine = Prefiller(Model(tp=2), device)
    pipe.send([engine.prefill(str(i), THEIRS) for i in range(5)])
    multiprocessing.parent_process().join()


@pytest.fixture
def other_process(device):
    """That of a prefiller, and its tickets. A fork need not import PyTorch, but spoils CUDA."""
    processes = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
    ours, theirs = processes.Pipe()
    process = processes.Process(target=lend_five, args=(device, theirs))
    process.start()
    theirs.close()
    try:
        yield process, ours.recv()
    finally:
        process.kill()
        process.join()


def test_a_prefiller_that_stalls_or_dies_writes_nothing_late(start, device, other_process):
    process, tickets = other_process
    decoder = start(Decoder, Model(), device)
    runtime, memory = decoder.caches[0].runtime, decoder.ranks[0].memory
    assert decoder.load(tickets[0], OURS) == "" and decoder.holds(OURS)
    assert (runtime.stats().ipc_mappings > 0) == (device == "cuda")

    def is_getting():
        return any("get" in str(it) for it in runtime.pending())

    def stall(request, ticket):
        os.kill(process.pid, signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        decoder.start(request, ticket, OURS)

    stall("aborted", tickets[1])
    until(is_getting)
    decoder.borrower.abort("aborted")
    decoder.step()
    assert decoder.finish("aborted")[0].is_aborted
    memory.fill_(EMPTY)
    os.kill(process.pid, signal.SIGCONT)
    assert decoder.load(tickets[2], [[2, 3, 6, 7]]) == ""
    assert decoder.holds([[2, 3, 6, 7]])

    decoder.loaders[0]._timeout = 0.05
    stall("late", tickets[3])
    assert decoder.finish("late")[0].failure
    decoder.loaders[0]._timeout = 600

    decoder.start("orphan", tickets[4], OURS)
    until(is_getting)
    process.kill()
    (outcome,) = decoder.finish("orphan")
    assert outcome.failure and not outcome.is_aborted
    until(lambda: runtime.stats().ipc_mappings == 0)
