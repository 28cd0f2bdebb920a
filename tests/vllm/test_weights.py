"""Pages move only between equal weights. Each decoder is checked against its own computation."""

import functools
import itertools
import json
import random
import shutil

import pytest
import safetensors.torch
import torch

from waiting import until

OPTIONS = {"model": "one name", "lease": 3600}
OTHER_WEIGHTS = "the weights are "
MIXED = "computed some of its pages before its weights or adapter changed"
NORM = "model.layers.0.input_layernorm"

_seeds = itertools.count()


def prompt(length=100):
    return random.Random(next(_seeds)).choices(range(3, 512), k=length)


def check(prefiller, decoder, refusal=None, tokens=None, parameters=None, **options):
    """Without a `refusal` the pages must be loaded. With one, the decoder must log it."""
    tokens = tokens or prompt()
    result = decoder.generate(tokens, parameters or prefiller.prefill(tokens, **options), **options)
    warnings = decoder.take_warnings()
    expected = decoder.generate(tokens, salt=f"unused {next(_seeds)}", **options)
    assert (result.tokens, expected.computed) == (expected.tokens, len(tokens))
    assert result.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert result.computed == (1 if refusal is None else len(tokens)), warnings
    assert (refusal or "") in warnings
    until(prefiller.is_idle)


@pytest.fixture(scope="module")
def checkpoints(model):
    return [model("llama", seed, num_key_value_heads=1) for seed in range(2)]


@pytest.fixture(scope="module")
def engines(start_shared, checkpoints):
    roles = "kv_producer", "kv_consumer"
    return [start_shared(checkpoints[0], role, OPTIONS, enable_lora=True) for role in roles]


@pytest.fixture
def pair(engines, checkpoints):
    """A prefiller and a decoder that have the first checkpoint."""
    for engine in engines:
        until(engine.is_idle)
        engine.reload(checkpoints[0])
        engine.reset_prefix_cache()
    check(*engines)
    return engines


@pytest.mark.parametrize("kind", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_another_checkpoint_and_updates_across_parallelism(start, pair, checkpoints, kind):
    prefiller, decoder = pair
    two = start(checkpoints[1], "kv_both", OPTIONS, **{kind: 2})
    check(two, decoder, OTHER_WEIGHTS)
    check(prefiller, two, "")  # Its ranks log in processes of their own.
    decoder.reload(checkpoints[1])
    check(two, decoder)
    two.reload(checkpoints[0])
    check(two, decoder, OTHER_WEIGHTS)
    check(prefiller, two)


def test_updates_of_latent_attention_and_experts_across_tensor_parallelism(start, model):
    sizes = {"q_lora_rank": None, "n_routed_experts": 4, "num_experts_per_tok": 2}
    sizes |= {"num_key_value_heads": 4, "moe_intermediate_size": 64, "n_group": 1, "topk_group": 1}
    # The CPU build garbles experts when it reloads them. Those of the last layer sway no page.
    sizes |= {"first_k_dense_replace": 3}
    old, new = (model("deepseek_v2", seed, **sizes) for seed in range(2))
    # With the CPU's custom operations, this model's prefill and decoding disagree in any engine.
    options = {"block_size": 16, "compilation_config": {"custom_ops": ["none"]}}
    prefiller = start(old, "kv_producer", OPTIONS, tensor_parallel_size=2, **options)
    decoder = start(new, "kv_consumer", OPTIONS, **options)
    check(prefiller, decoder, OTHER_WEIGHTS)
    prefiller.reload(new)
    check(prefiller, decoder)


@pytest.mark.parametrize("first", [0, 1], ids=["prefiller", "decoder"])
def test_an_update_of_one_side_and_then_the_other(pair, checkpoints, first):
    pair[first].reload(checkpoints[1])
    check(*pair, OTHER_WEIGHTS)
    pair[1 - first].reload(checkpoints[1])
    check(*pair)


def test_a_ticket_keeps_the_weights_of_its_pages(pair, checkpoints):
    prefiller, decoder = pair
    early, late = prompt(), prompt()
    tickets = prefiller.prefill(early), prefiller.prefill(late)
    prefiller.reload(checkpoints[1])
    assert decoder.generate(early, tickets[0]).computed == 1
    decoder.reload(checkpoints[1])
    check(*pair, OTHER_WEIGHTS, late, tickets[1])


def test_a_prefill_that_spans_an_update(pair, checkpoints):
    prefiller, decoder = pair
    tokens = prompt(200)
    with prefiller.held():
        id = prefiller.submit(tokens, {"do_remote_decode": True}, max_tokens=1)
        prefiller.step()
        for engine in pair:
            engine.reload(checkpoints[1])
    check(*pair, MIXED, tokens, prefiller.result(id).parameters)


def test_a_prefix_cache_from_before_an_update_is_refused_once(pair, checkpoints):
    shared = prompt(70)
    pair[0].generate(shared)
    for engine in pair:
        engine.reload(checkpoints[1])
    for refusal in (MIXED, None, None):
        check(*pair, refusal, shared + prompt(40))
        pair[1].reset_prefix_cache()


def load_norm(model):
    model.load_weights([(f"{NORM}.weight", torch.linspace(0, 2, 256))])


def write_norm(model):
    model.get_submodule(NORM).weight.data.copy_(torch.linspace(0, 2, 256))


def patch_norm(index, model):
    from vllm.model_executor.model_loader import checkpoint_weight_patch as patches

    values, indices = torch.tensor([9.0]), torch.tensor([index])
    patch = patches.CheckpointWeightPatch(f"{NORM}.weight", (256,), torch.float32, values, indices)
    patches.load_checkpoint_weight_patches(model, [patch])


@pytest.mark.parametrize(
    "update",
    [
        lambda engine: engine.apply(write_norm),
        lambda engine: engine.apply_unannounced(load_norm),
        lambda engine: (engine.apply_unannounced(write_norm), engine.reset_prefix_cache()),
    ],
    ids=["a write by RPC", "a load in the process", "a write in the process and a reset"],
)
def test_updates_that_go_around_vllms_own(pair, update):
    update(pair[0])
    check(*pair, OTHER_WEIGHTS)
    update(pair[1])
    check(*pair)


def test_a_write_that_follows_a_reload_before_any_step(pair, checkpoints):
    pair[0].reload(checkpoints[0])
    pair[0].apply(write_norm)
    check(*pair, OTHER_WEIGHTS)


def test_sparse_updates_add_up(pair):
    for engine, indices in zip(pair, ([1, 2], [2]), strict=True):
        for index in indices:
            engine.apply(functools.partial(patch_norm, index))
    check(*pair, OTHER_WEIGHTS)


def save_adapter(path, seed):
    torch.manual_seed(seed)
    module = "base_model.model.model.layers.0.self_attn.v_proj"
    shapes = {"lora_A": (8, 256), "lora_B": (64, 8)}
    tensors = {f"{module}.{name}.weight": torch.randn(it) / 4 for name, it in shapes.items()}
    safetensors.torch.save_file(tensors, path / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (path / "adapter_config.json").write_text(json.dumps(config))


def test_different_adapters_under_one_name(pair, tmp_path):
    prefiller, decoder = pair
    adapter = {"lora_name": "tuned", "lora_int_id": 1, "lora_path": str(tmp_path)}
    renewed = {**adapter, "load_inplace": True}
    save_adapter(tmp_path, 0)
    cached = prompt()
    prefiller.generate(cached, adapter=adapter)
    save_adapter(tmp_path, 1)
    for _ in ("before the decoder has read its own", "after"):
        check(*pair, "LoRA adapter 'tuned' is ", adapter=adapter)
    check(*pair)
    check(*pair, adapter=renewed)
    check(*pair, adapter=adapter)
    check(*pair, MIXED, cached, adapter=adapter)


def test_a_checkpoint_that_is_replaced_while_an_engine_starts(start, pair, checkpoints, tmp_path):
    path = shutil.copytree(checkpoints[1], tmp_path / "latest")
    shutil.copy(checkpoints[0] / "model.safetensors", path / "next")
    prefiller = start(path, "kv_producer", OPTIONS, worker_cls="workers.ReplacesItsCheckpoint")
    check(prefiller, pair[1], "not from a checkpoint")
    prefiller.reload(path)
    check(prefiller, pair[1])
