import contextlib
import os

import pytest
import torch
import transformers
from engines import SECRET, Engine

os.environ.update(
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    PEERLANE_SECRET=SECRET,
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
)

SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,  # Large enough for every token to sway the output.
    "tie_word_embeddings": False,
}


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Saves a tiny model with random weights."""

    def make(kind, seed=0, **options):
        torch.manual_seed(seed)
        path = tmp_path_factory.mktemp(kind)
        config = transformers.AutoConfig.for_model(kind, **{**SIZES, **options})
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
        return path

    return make


def _starter():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            contextlib.closing(Engine(*arguments, **options))
        )


start = pytest.fixture(_starter, name="start")
start_shared = pytest.fixture(_starter, name="start_shared", scope="module")
