"""Kinds of attention and of parallelism, on tiny models with random weights."""

import random
from types import SimpleNamespace

import pytest

import peerlane as pl
from waiting import until


def check(single, prefiller, decoder, lengths=(33, 200)):
    until(decoder.is_idle)  # It may take longer to start than a lease lasts.
    for length in lengths:
        tokens = random.Random(length).choices(range(3, 512), k=length)
        expected = single.generate(tokens)
        result = decoder.generate(tokens, prefiller.prefill(tokens))
        assert (result.tokens, result.computed) == (expected.tokens, 1), length
        assert result.logprobs == pytest.approx(expected.logprobs, abs=1e-3), length
    until(prefiller.is_idle)
    until(decoder.is_idle)


@pytest.mark.parametrize("heads", [4, 1], ids=["split heads", "a replicated head"])
def test_tensor_parallelism_differs_in_both_directions(start, model, heads):
    path = model("llama", num_key_value_heads=heads)
    single, one = start(path), start(path, "kv_both")
    two = start(path, "kv_both", tensor_parallel_size=2)
    check(single, one, two)
    check(single, two, one, lengths=(40, 150))


def test_pipeline_parallelism_differs_in_both_directions(start, model):
    path = model("llama", num_key_value_heads=2)
    single, one = start(path), start(path, "kv_both")
    two = start(path, "kv_both", pipeline_parallel_size=2)
    check(single, one, two)
    check(single, two, one, lengths=(40, 150))


def test_sliding_windows_beside_full_attention(start, model):
    kinds = ["sliding_attention", "full_attention"] * 2
    path = model(
        "gemma2", head_dim=64, sliding_window=40, layer_types=kinds, tie_word_embeddings=True
    )
    engines = start(path), start(path, "kv_producer"), start(path, "kv_consumer")
    # With 71 and 199 tokens, the last one pushes a page out of the window.
    check(*engines, lengths=(20, 70, 71, 72, 199, 300))
    check(*engines, lengths=(71, 199))  # Both prefix caches have these.


def test_latent_attention(start, model):
    path = model(
        "deepseek_v2",
        num_key_value_heads=4,
        first_k_dense_replace=4,
        q_lora_rank=None,
        n_routed_experts=4,
        num_experts_per_tok=2,
    )
    # With the CPU's custom operations, this model's prefill and decoding disagree in any engine.
    options = {"block_size": 16, "compilation_config": {"custom_ops": ["none"]}}
    engines = [start(path, role, **options) for role in (None, "kv_producer", "kv_consumer")]
    check(*engines, lengths=(33, 100))


def test_an_engine_decodes_its_own_prefill(start, model):
    path = model("llama", num_key_value_heads=2)
    single, both = start(path), start(path, "kv_both")
    check(single, both, both, lengths=(20, 100))


def test_a_scheduler_on_each_rank_is_refused():
    from vllm.config import ParallelConfig

    from peerlane.vllm._model import check_support

    parallel = ParallelConfig(tensor_parallel_size=2)
    parallel.distributed_executor_backend = "external_launcher"
    with pytest.raises(pl.InvalidArgument, match="external_launcher with several ranks"):
        check_support(SimpleNamespace(parallel_config=parallel), None)


def test_recurrent_layers_are_refused_by_name(start, model):
    path = model(
        "lfm2",
        num_key_value_heads=2,
        conv_dim=256,
        block_dim=256,
        layer_types=["conv", "full_attention"] * 2,
    )
    with pytest.raises(RuntimeError, match="does not support the MambaSpec of layer 'model.layers"):
        start(path, "kv_producer").is_idle()
