"""A trained model on a prefiller and a decoder, against a single engine without a connector."""

import dataclasses
import random
import signal

import pytest
from engines import PAGE_TOKENS, SECRET

from peerlane.vllm._tickets import Ticket
from waiting import until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Longer than a test waits, so pages that come back were not freed by an expiry.
LONG = {"lease": 3600, "timeout": 3600}


@pytest.fixture(scope="module")
def engines(start_shared):
    return (
        start_shared(MODEL),
        start_shared(MODEL, "kv_producer", LONG),
        start_shared(MODEL, "kv_consumer", LONG),
    )


@pytest.fixture
def single(engines):
    return engines[0]


@pytest.fixture
def prefiller(engines):
    yield engines[1]
    until(engines[1].is_idle)


@pytest.fixture
def decoder(engines):
    engines[2].take_warnings()
    yield engines[2]
    until(engines[2].is_idle)


@pytest.fixture
def prompt(request):
    """Makes prompts that no prefix cache has. They repeat a phrase, which the model continues."""
    generator = random.Random(request.node.name)
    return lambda length=100: (generator.sample(range(1000, 20000), 23) * 23)[:length]


def check(result, expected, computed):
    assert result.tokens == expected.tokens
    assert result.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert result.computed == computed


@pytest.mark.parametrize("length", [2, 31, 32, 33, 65, 300])
def test_the_decoder_computes_one_token_of_the_prompt(single, prefiller, decoder, prompt, length):
    tokens = prompt(length)
    parameters = prefiller.prefill(tokens)
    assert prefiller.used_pages() == -(-length // PAGE_TOKENS)
    check(decoder.generate(tokens, parameters), single.generate(tokens), computed=1)


def test_a_prompt_of_one_token_lends_nothing(prefiller):
    assert prefiller.prefill([1000]) is None


def test_the_wrong_pages_give_other_tokens(single, prefiller, decoder, prompt):
    tokens, others = prompt(), prompt()
    right, wrong = prefiller.prefill(tokens), prefiller.prefill(others)
    secret = SECRET.encode()
    ticket, other = (Ticket.verify(it["peerlane"]["ticket"], secret) for it in (right, wrong))
    forged = dataclasses.replace(ticket, pages=other.pages).sign(secret)
    result = decoder.generate(tokens, {**right, "peerlane": {"ticket": forged}})
    assert result.computed == 1 and result.tokens != single.generate(tokens).tokens
    check(decoder.generate(others, wrong), single.generate(others), computed=1)


def test_more_requests_than_the_decoder_runs_at_once(single, prefiller, decoder, prompt):
    prompts = [prompt(20 + 3 * i) for i in range(24)]
    parameters = [prefiller.prefill(it) for it in prompts]
    with decoder.held():
        ids = [decoder.submit(*it) for it in zip(prompts, parameters, strict=True)]
    references = [single.submit(it) for it in prompts]
    for id, reference in zip(ids, references, strict=True):
        check(decoder.result(id), single.result(reference), computed=1)


@pytest.mark.parametrize("cached_by", ["prefiller", "decoder"])
@pytest.mark.parametrize("length", [65, 130])
def test_prefix_cache_hits(single, prefiller, decoder, prompt, cached_by, length):
    tokens = prompt(length)
    engine = prefiller if cached_by == "prefiller" else decoder
    engine.generate(tokens[:65])
    assert engine.generate(tokens[:65]).computed == 1
    check(decoder.generate(tokens, prefiller.prefill(tokens)), single.generate(tokens), computed=1)


def test_several_samples_share_a_ticket(prefiller, decoder, prompt):
    tokens = prompt()
    assert decoder.generate(tokens, prefiller.prefill(tokens), n=3, temperature=1).computed == 3


def test_prompt_logprobs_need_no_pages(single, prefiller, decoder, prompt):
    tokens = prompt()
    result = decoder.generate(tokens, prefiller.prefill(tokens), prompt_logprobs=0)
    check(result, single.generate(tokens), computed=len(tokens))


def test_preemption_on_both_sides(single, prefiller, decoder, prompt):
    tokens = prompt(200)
    with prefiller.held():
        id = prefiller.submit(tokens, {"do_remote_decode": True}, max_tokens=1)
        prefiller.step()
        prefiller.preempt_all()
    parameters = prefiller.result(id).parameters
    with decoder.held():
        id = decoder.submit(tokens, parameters)
        until(lambda: decoder.step() or decoder.statuses() == ["RUNNING"])
        decoder.preempt_all()
    check(decoder.result(id), single.generate(tokens), computed=1 + len(tokens))


def test_a_request_is_aborted_on_the_prefiller(prefiller, prompt):
    with prefiller.held():
        id = prefiller.submit(prompt(200), {"do_remote_decode": True}, max_tokens=1)
        prefiller.step()
        assert prefiller.used_pages() > 0
        prefiller.abort(id)
        assert prefiller.used_pages() == 0


def test_a_request_is_aborted_before_its_load(prefiller, decoder, prompt):
    tokens = prompt()
    with decoder.held():
        decoder.abort(decoder.submit(tokens, prefiller.prefill(tokens)))
        assert prefiller.used_pages() > 0
    until(prefiller.is_idle)


def test_a_request_is_aborted_during_its_load(single, prefiller, decoder, prompt):
    tokens = prompt()
    parameters = prefiller.prefill(tokens)
    prefiller.signal(signal.SIGSTOP)
    try:
        id = decoder.submit(tokens, parameters)
        until(lambda: decoder.statuses() == ["WAITING_FOR_REMOTE_KVS"])
        decoder.abort(id)
        until(decoder.is_idle)
    finally:
        prefiller.signal(signal.SIGCONT)
    until(prefiller.is_idle)
    check(decoder.generate(tokens), single.generate(tokens), computed=len(tokens))


def test_clients_cannot_misuse_tickets(single, prefiller, decoder, prompt):
    for change, message in [
        (lambda it: {**it, "peerlane": {"ticket": it["peerlane"]["ticket"] + "A"}}, "was changed"),
        (lambda it: {**it, "peerlane": [1]}, "has no ticket"),
    ]:
        tokens = prompt()
        parameters = prefiller.prefill(tokens)
        check(decoder.generate(tokens, change(parameters)), single.generate(tokens), len(tokens))
        assert message in decoder.take_warnings()
        other = prompt()
        check(decoder.generate(other, parameters), single.generate(other), len(other))
        assert "another prompt" in decoder.take_warnings()
    tokens = prompt()
    result = decoder.generate(tokens, prefiller.prefill(tokens, salt="one"), salt="another")
    assert result.computed == len(tokens)
    assert decoder.prefill(prompt()) is None


def test_leases_that_expire_and_a_prefiller_that_is_killed(start, single, decoder, prompt):
    prefiller = start(MODEL, "kv_producer", {"lease": 3})
    tokens = prompt()
    parameters = prefiller.prefill(tokens)
    until(prefiller.is_idle)
    assert "expired" in prefiller.take_warnings()
    check(decoder.generate(tokens, parameters), single.generate(tokens), len(tokens))
    assert "its lease had ended" in decoder.take_warnings()

    during, after = prompt(), prompt()
    parameters = [prefiller.prefill(during), prefiller.prefill(after)]
    prefiller.signal(signal.SIGSTOP)
    id = decoder.submit(during, parameters[0])
    until(lambda: decoder.statuses() == ["WAITING_FOR_REMOTE_KVS"])
    prefiller.kill()
    check(decoder.result(id), single.generate(during), len(during))
    check(decoder.generate(after, parameters[1]), single.generate(after), len(after))
    assert "cannot be reached" in decoder.take_warnings()


def test_a_decoder_is_killed_and_restarted(start, single, prefiller, prompt):
    first, tokens = start(MODEL, "kv_consumer"), prompt()
    check(first.generate(tokens, prefiller.prefill(tokens)), single.generate(tokens), computed=1)
    until(prefiller.is_idle)
    tokens = prompt()
    parameters = prefiller.prefill(tokens)
    first.hold(True)
    first.submit(tokens, parameters)
    first.step()
    first.kill()
    second = start(MODEL, "kv_consumer")
    check(second.generate(tokens, parameters), single.generate(tokens), computed=1)


def test_another_model_is_refused_by_name(start, prefiller, prompt):
    decoder = start("distilbert/distilgpt2", "kv_consumer", {"on_failure": "fail"})
    tokens = prompt()
    assert decoder.generate(tokens, prefiller.prefill(tokens)).reason == "error"
    expected = f"model is '{MODEL}' at the prefiller and 'distilbert/distilgpt2' here"
    assert expected in decoder.take_warnings()
    until(decoder.is_idle)


def test_another_layout_is_refused_by_name(start, single, prefiller, prompt):
    decoder, tokens = start(MODEL, "kv_consumer", block_size=64), prompt()
    check(decoder.generate(tokens, prefiller.prefill(tokens)), single.generate(tokens), len(tokens))
    expected = "block_size of layer 'model.layers.0.self_attn.attn' is 32 at the prefiller and 64"
    assert expected in decoder.take_warnings()
