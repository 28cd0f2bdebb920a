"""peerlane.vllm without vLLM: pages move only between equal weights.

tests/vllm/test_weights.py has real engines and vLLM's own updates.
"""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from kv_engines import OURS, PAGE_TOKENS, SECRET, THEIRS, Decoder, Model, Prefiller
from peerlane.vllm import _weights
from peerlane.vllm._adapters import Adapters
from peerlane.vllm._borrower import Load, Orders
from peerlane.vllm._digests import tensor_digest
from peerlane.vllm._inspector import Inspector
from peerlane.vllm._loader import Outcome
from peerlane.vllm._prefills import Prefills
from peerlane.vllm._tickets import Lease, Ticket
from peerlane.vllm._weights import Weights
from waiting import until

CPU = torch.device("cpu")
OTHER_WEIGHTS, MIXED = "the weights are ", "before its weights or adapter changed"
TUNED = SimpleNamespace(lora_name="tuned", lora_int_id=1, lora_path="path", load_inplace=False)


def checkpoint(version):
    return {f"{name}.weight": torch.arange(24.0).view(4, 6) + version for name in "ab"}


class Shard:
    """A rank's rows of a model, which it keeps transposed."""

    def __init__(self, rank, ranks, version):
        self.rank, self.ranks = rank, ranks
        self.parameters = {name: torch.zeros(4 // ranks, 6).t() for name in checkpoint(0)}
        self.load_weights(checkpoint(version).items())

    def load_weights(self, weights):
        names = set()
        for name, tensor in weights:
            name = name.removeprefix("trainer.")
            names.add(name)
            if not tensor.is_meta:
                ours, parameter = tensor.chunk(self.ranks)[self.rank].t(), self.parameters[name]
                parameter.data.copy_(ours.where(~ours.isnan(), parameter))
        return names


class AdapterCache:
    """As vLLM's, it reads an adapter when a request first runs with it."""

    def __init__(self):
        self.on_disk, self.ids, self.reads = 0, set(), 0

    def _load_adapter(self, adapter):
        self.reads += 1
        matrices = {"lora_a": torch.ones(2, 6), "lora_b": torch.ones(4, 2) * self.on_disk}
        return SimpleNamespace(loras={"a": SimpleNamespace(scaling=1, **matrices)})

    def list_adapters(self):
        return self.ids

    def add_adapter(self, adapter):
        if adapter.lora_int_id not in self.ids:
            self._load_adapter(adapter)
            self.ids.add(adapter.lora_int_id)


class Engine:
    def __init__(self, ranks=1, version=0, knows_checkpoint=True):
        digests = {name: tensor_digest(it, CPU) for name, it in checkpoint(version).items()}
        digests = digests if knows_checkpoint else None
        self.shards = [Shard(rank, ranks, version) for rank in range(ranks)]
        self.adapters = [AdapterCache() for _ in range(ranks)]
        self.inspectors = [
            Inspector(Weights(it, it.parameters.items, digests, CPU), Adapters(lora, CPU), n, ranks)
            for n, (it, lora) in enumerate(zip(self.shards, self.adapters, strict=True))
        ]
        self.steps, self.evicted = 0, set()
        manager = SimpleNamespace(
            block_pool=SimpleNamespace(num_gpu_blocks=12),
            coordinator=SimpleNamespace(single_type_managers=[]),
            get_blocks=lambda request: SimpleNamespace(blocks=[]),
            evict_blocks=self.evicted.update,
        )
        self.lender = SimpleNamespace(lend=lambda request: Lease("", "", 0, 1, 1))
        self.prefills = Prefills(self.lender, manager, [PAGE_TOKENS], ranks, SECRET)

    def update(self, tensors):
        for shard in self.shards:
            shard.load_weights(tensors.items())

    def write(self, rank=0):
        self.shards[rank].parameters["b.weight"].data[0, 0] += 1
        for inspector in self.inspectors:
            inspector.weights.suspect()

    def step(self, tokens, new_pages=None, adapter=None):
        """The ranks' reports."""
        self.steps += 1
        running = SimpleNamespace(req_ids=["id"], new_block_ids=[new_pages], resumed_req_ids=())
        output = SimpleNamespace(scheduled_cached_reqs=running, num_scheduled_tokens={"id": tokens})
        ending = self.prefills.schedule(output, self.steps)
        for inspector, adapters in zip(self.inspectors, self.adapters, strict=True):
            if adapter:
                adapters.add_adapter(adapter)
            inspector.begin(self.steps, computes=True)
        return {rank: it.reports(ending) for rank, it in enumerate(self.inspectors)}

    def prefill(self, pages=THEIRS[0], cached_pages=0, adapter=None, midway=lambda: None):
        """Takes two steps, of which the second computes the last page. Returns the ticket."""
        request = SimpleNamespace(request_id="id", num_prompt_tokens=16, lora_request=adapter)
        self.prefills.add(request, "prompt")
        request.num_computed_tokens = cached_pages * PAGE_TOKENS
        self.prefills.note_cached("id", request.num_computed_tokens)
        self.prefills.admit("id", [pages[:3]])
        self.prefills.write_tickets(self.step(12 - request.num_computed_tokens, None, adapter))
        midway()
        request.num_computed_tokens = 12
        reports = self.step(4, [pages[3:]], adapter)
        envelope = self.prefills.finish("id", [pages], is_whole=True)
        self.prefills.write_tickets(reports)
        return envelope["ticket"]

    def refusal(self, ticket, adapter=None, midway=lambda: None):
        orders = Orders([Load("id", Ticket.verify(ticket, SECRET), [], adapter)])
        loads = [inspector.screened(orders).loads[0] for inspector in self.inspectors]
        midway()
        outcomes = [Outcome("id", it.other_weights) for it in loads]
        pairs = zip(self.inspectors, outcomes, strict=True)
        return "".join(inspector.confirmed(outcome).failure for inspector, outcome in pairs)


def test_a_digest_tells_each_bit_and_place_but_no_layout():
    tensor = torch.arange(300_003, dtype=torch.int32).to(torch.int16).view(3, -1)
    others = [tensor.flip(0), tensor.flip(1), tensor.view(-1, 3), tensor.view(torch.float16)]
    for places in ([0], [-1], [270_000], [1, 3], [3, 7], [1, 8193]):
        others.append(tensor.clone())
        others[-1].view(-1)[places] ^= -(1 << 15)
    others += [tensor[0, 0], tensor[0, :1], tensor[1:2, 1], tensor[:0]]
    assert len({tensor_digest(it, CPU) for it in [tensor, *others]}) == 1 + len(others)
    unaligned = torch.cat([tensor.new_zeros(1), tensor.view(-1)])[1:].view(3, -1)
    for same in (unaligned, tensor.t().contiguous().t(), torch.nn.Parameter(tensor, False)):
        assert tensor_digest(same, CPU) == tensor_digest(tensor, CPU)


def test_a_digest_is_the_same_on_a_gpu(needs_gpu):
    tensor, gpu = torch.randn(3, 3_000_001).bfloat16(), torch.device("cuda", 0)
    digests = {tensor_digest(it, on) for it in (tensor, tensor.to(gpu)) for on in (CPU, gpu)}
    assert len(digests) == 1


@pytest.mark.parametrize("theirs, ours", [(1, 1), (2, 2), (1, 2), (4, 2)])
@pytest.mark.parametrize("first", [0, 1], ids=["prefiller", "decoder"])
def test_only_equal_weights_match_however_they_are_sharded(theirs, ours, first):
    prefiller, decoder = engines = Engine(theirs), Engine(ours)
    assert decoder.refusal(prefiller.prefill()) == ""
    assert OTHER_WEIGHTS in Engine(ours, version=1).refusal(prefiller.prefill())
    engines[first].update(checkpoint(1))
    assert OTHER_WEIGHTS in decoder.refusal(prefiller.prefill())
    for name, tensor in reversed(checkpoint(1).items()):
        assert OTHER_WEIGHTS in decoder.refusal(prefiller.prefill())
        engines[1 - first].update({name: tensor})
    assert decoder.refusal(prefiller.prefill()) == ""
    assert Engine(ours, version=1).refusal(prefiller.prefill()) == ""


def test_a_refused_load_writes_nothing_and_ends_its_lease():
    with (
        contextlib.closing(Prefiller(Model())) as lender,
        contextlib.closing(Decoder(Model())) as to,
    ):
        prefiller = Engine()
        prefiller.lender.lend = lender.lender.lend
        lender.ranks[0].compute(THEIRS)
        for version, pages in [(1, [[]]), (0, OURS)]:
            to.screen = Engine(version=version).inspectors[0].screened
            assert (OTHER_WEIGHTS in to.load(prefiller.prefill(), OURS)) == (version == 1)
            assert to.holds(pages)
            until(lender.step).clear()


def test_pages_keep_the_weights_that_computed_them():
    prefiller, old, new = Engine(), Engine(), Engine(version=1)
    before = prefiller.prefill()
    across = prefiller.prefill(midway=lambda: prefiller.update(checkpoint(1)))
    assert old.refusal(before) == "" and OTHER_WEIGHTS in new.refusal(before)
    assert MIXED in old.refusal(across) and MIXED in new.refusal(across)
    assert new.refusal(prefiller.prefill(midway=lambda: prefiller.update(checkpoint(1)))) == ""


def test_old_pages_spoil_those_computed_from_them_and_leave_the_prefix_cache():
    prefiller, decoder = Engine(), Engine(version=1)
    prefiller.prefill([1, 2, 3, 4])
    prefiller.update(checkpoint(1))
    assert decoder.refusal(prefiller.prefill([2, 3, 9, 10])) == ""
    assert decoder.refusal(prefiller.prefill([2, 3, 5, 6], cached_pages=2)) == ""
    assert not prefiller.evicted
    assert MIXED in decoder.refusal(prefiller.prefill([1, 5, 6, 7], cached_pages=1))
    assert prefiller.evicted == {1, 5, 6, 7}
    # Page 1 has left the attention window.
    assert MIXED in decoder.refusal(prefiller.prefill([0, 7, 8, 9], cached_pages=2))
    assert decoder.refusal(prefiller.prefill([0, 3, 8, 9], cached_pages=2)) == ""


def test_an_update_during_a_load_fails_it():
    decoder = Engine()
    refusal = decoder.refusal(Engine().prefill(), midway=lambda: decoder.update(checkpoint(1)))
    assert OTHER_WEIGHTS in refusal


def test_parameters_that_were_written_count_as_they_are_until_they_are_loaded():
    prefiller, decoder = Engine(2), Engine(2)
    prefiller.write(rank=1)
    assert "(with 'b' not from a checkpoint) at the pre" in decoder.refusal(prefiller.prefill())
    assert OTHER_WEIGHTS in Engine().refusal(prefiller.prefill())
    decoder.write(rank=1)
    assert decoder.refusal(prefiller.prefill()) == ""
    decoder.write(rank=1)
    for name in ("a.weight", "b.weight"):
        assert OTHER_WEIGHTS in decoder.refusal(prefiller.prefill())
        for engine in (prefiller, decoder):
            engine.update({name: checkpoint(0)[name]})
    assert decoder.refusal(prefiller.prefill()) == Engine().refusal(prefiller.prefill()) == ""


def test_a_written_module_counts_until_all_of_its_tensors_are_loaded():
    def fingerprint(is_written, loaded):
        fused = torch.zeros(2)

        def load_weights(weights):
            for name, tensor in weights:
                if name in parts:
                    fused[parts.index(name)] = tensor
                    yield "attention.qk.weight"

        model = SimpleNamespace(load_weights=lambda weights: set(load_weights(weights)))
        digests = dict.fromkeys([*parts, out, "mlp.weight"], tensor_digest(fused[0], CPU))
        weights = Weights(model, {"attention.qk.weight": fused}.items, digests, CPU)
        fused += is_written
        weights.suspect()
        for name in loaded:
            weights.refresh(1)
            model.load_weights([(name, torch.tensor(5.0))])
        weights.refresh(2)
        return weights.fingerprint

    parts, out = ["attention.q.weight", "attention.k.weight"], "attention.out.weight"
    assert fingerprint(True, parts[:1]) != fingerprint(False, parts[:1])
    assert fingerprint(True, [*parts, out]) == fingerprint(False, [*parts, out])


@pytest.mark.parametrize("knows_checkpoint", [True, False])
def test_the_order_counts_where_a_tensor_may_have_two_names(knows_checkpoint):
    renamed = {f"trainer.{name}": tensor for name, tensor in checkpoint(1).items()}
    prefiller, decoder = engines = Engine(1, 0, knows_checkpoint), Engine(2, 0, knows_checkpoint)
    for engine in engines:
        engine.update(checkpoint(0))
        engine.update(renamed)
    assert decoder.refusal(prefiller.prefill()) == ""
    prefiller.update(checkpoint(0))
    assert "in another order" in decoder.refusal(prefiller.prefill())
    decoder.update(dict(reversed(checkpoint(0).items())))
    assert MIXED in decoder.refusal(prefiller.prefill(midway=lambda: prefiller.update(renamed)))
    prefiller.update(checkpoint(0))
    assert decoder.refusal(prefiller.prefill()) == ""


def test_a_look_between_steps_tells_a_write_from_the_load_before_it():
    prefiller, decoder = Engine(), Engine(version=1)
    prefiller.prefill([1, 2, 3, 4])
    prefiller.update(checkpoint(1))
    prefiller.inspectors[0].look()
    assert MIXED in decoder.refusal(prefiller.prefill([4, 5, 6, 7], cached_pages=1))
    prefiller.update(checkpoint(1))
    prefiller.inspectors[0].look()
    prefiller.write()
    assert OTHER_WEIGHTS in decoder.refusal(prefiller.prefill())


def test_without_a_checkpoint_the_parameters_count():
    prefiller = Engine(2, knows_checkpoint=False)
    assert Engine(2, knows_checkpoint=False).refusal(prefiller.prefill()) == ""
    assert OTHER_WEIGHTS in Engine(2, 1, knows_checkpoint=False).refusal(prefiller.prefill())
    prefiller.update(checkpoint(1))
    assert Engine(version=1).refusal(prefiller.prefill()) == ""

    hidden = {"a.weight": torch.empty(0)}
    assert len({Weights(Shard(0, 1, 0), hidden.items, None, CPU).fingerprint for _ in "ab"}) == 2


def test_sparse_updates_add_up():
    patches = torch.full((2, 4, 6), torch.nan)
    patches[0, 0, 0] = patches[1, 3, 3] = -1
    prefiller, decoder, late = Engine(), Engine(2), Engine()
    for engine, each in [(prefiller, patches), (decoder, patches), (late, patches[1:])]:
        for patch in each:
            engine.update({"a.weight": patch})
    assert decoder.refusal(prefiller.prefill()) == ""
    assert OTHER_WEIGHTS in late.refusal(prefiller.prefill())


def test_updates_that_fail_are_unfinished_or_load_stand_ins():
    prefiller, decoder = Engine(), Engine()
    decoder.update({"b.weight": torch.empty(4, 6, device="meta")})
    assert decoder.refusal(prefiller.prefill()) == ""
    decoder.update({"b.weight": torch.empty(4, 6, device="meta")})
    decoder.write()
    assert OTHER_WEIGHTS in decoder.refusal(prefiller.prefill())

    decoder = Engine()
    parameters, tensor = decoder.shards[0].parameters, decoder.shards[0].parameters["a.weight"]
    parameters["a.weight"] = tensor.to("meta")
    decoder.update({})
    assert "in the midst of an update" in decoder.refusal(prefiller.prefill())
    parameters["a.weight"] = tensor
    assert decoder.refusal(prefiller.prefill()) == ""

    for engine in (prefiller, decoder):
        with pytest.raises(RuntimeError):
            engine.update({"a.weight": torch.zeros(5, 5)})
    assert OTHER_WEIGHTS in decoder.refusal(prefiller.prefill())


def test_steps_and_loads_read_no_weights(monkeypatch):
    prefiller, decoder = Engine(), Engine()
    for engine in (prefiller, decoder):
        engine.update(checkpoint(1))
    decoder.refusal(prefiller.prefill())
    monkeypatch.setattr(_weights, "tensor_digest", None)
    assert decoder.refusal(prefiller.prefill()) == ""


def test_adapters_count_as_each_side_has_read_them_or_will():
    prefiller, decoder = Engine(), Engine()
    theirs, ours = prefiller.adapters[0], decoder.adapters[0]
    ticket = prefiller.prefill(adapter=TUNED)
    assert (decoder.refusal(ticket, TUNED), ours.reads) == ("", 1)
    theirs.on_disk = ours.on_disk = 1
    assert "LoRA adapter 'tuned' is " in decoder.refusal(prefiller.prefill(adapter=TUNED), TUNED)
    assert decoder.refusal(prefiller.prefill([5, 6, 8, 9])) == ""

    theirs.ids.clear()
    assert MIXED in decoder.refusal(prefiller.prefill(cached_pages=1, adapter=TUNED), TUNED)
    assert decoder.refusal(prefiller.prefill([5, 6, 8, 9], cached_pages=1)) == ""
    ticket = prefiller.prefill(adapter=TUNED)
    ours.add_adapter(TUNED)
    ours.on_disk, reads = 2, ours.reads
    assert (decoder.refusal(ticket, TUNED), ours.reads) == ("", reads)
    renewed = SimpleNamespace(**{**vars(TUNED), "load_inplace": True})
    assert "LoRA adapter 'tuned' is " in decoder.refusal(ticket, renewed)
    ours.ids, ours.on_disk = set(), None
    assert "unreadable" in decoder.refusal(ticket, TUNED)


def test_an_adapter_that_was_replaced_but_still_runs_spoils_the_prefix_cache():
    prefiller, decoder = Engine(), Engine()
    renewed = SimpleNamespace(**{**vars(TUNED), "lora_int_id": 2})
    prefiller.prefill(adapter=TUNED)
    prefiller.adapters[0].on_disk = decoder.adapters[0].on_disk = 1
    assert decoder.refusal(prefiller.prefill(adapter=renewed), renewed) == ""
    # A request that has waited meanwhile fills pages, and lends none.
    prefiller.prefills.note_cached("old", 0)
    prefiller.prefills.admit("old", [[5]])
    prefiller.step(0, adapter=TUNED)
    ticket = prefiller.prefill([5, 6, 8, 9], cached_pages=1, adapter=renewed)
    assert MIXED in decoder.refusal(ticket, renewed)
    assert decoder.refusal(prefiller.prefill([5, 6, 8, 9], adapter=renewed), renewed) == ""
