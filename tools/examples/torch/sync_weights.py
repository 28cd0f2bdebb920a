"""Trains a Hugging Face Llama under FSDP2 on 2 ranks, and syncs it to 3 tensor-parallel workers.

The trainers shard each tensor by rows, in halves. The workers shard by rows or by columns, in
thirds, and begin with random weights. After each step their logits must be the trainers'.
"""

import argparse
import multiprocessing
import sys
import tempfile
from multiprocessing.connection import wait
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import peerlane as pl
from peerlane.torch import WeightSync

TRAINERS = ["trainer0", "trainer1"]
WORKERS = ["worker0", "worker1", "worker2"]
TEXT = "A peer lane carries weights from the trainers to the workers."
LOGITS = 1  # The id of a transfer.
TOLERANCE = 1e-3  # Tensor parallelism adds in another order.


def train(rt: pl.Runtime, mesh: DeviceMesh, tokens: torch.Tensor, options: Any) -> None:
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    for part in [*model.model.layers, model]:
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    with WeightSync(rt, model.state_dict()) as sync:
        sync.wait_for(WORKERS)
        for step in range(1, options.steps + 1):
            output = model(tokens, labels=tokens)
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if missed := sync.send(step, model.state_dict()).missed:
                raise SystemExit(f"step {step}: {missed}")

            with torch.no_grad():
                logits = model(tokens).logits
            model.reshard()
            if mesh.get_rank() == 0:
                compare(rt, step, logits, output.logits)


def compare(rt: pl.Runtime, step: int, logits: torch.Tensor, earlier: torch.Tensor) -> None:
    theirs = [torch.empty_like(logits) for _ in WORKERS]
    for worker, each in zip(WORKERS, theirs, strict=True):
        rt.device(0).receive(LOGITS, each, peer=worker).get()
    error = (torch.stack(theirs) - logits).abs().max().item()
    moved = (earlier - logits).abs().max().item()
    if not error < TOLERANCE < moved / 10:
        raise SystemExit(f"step {step} moved the logits by {moved}; the workers are {error} off")
    print(
        f"step {step} moved the logits by {moved:.2f}; the workers' are equal, within {error:.0e}",
        flush=True,
    )


def serve(rt: pl.Runtime, mesh: DeviceMesh, tokens: torch.Tensor, options: Any) -> None:
    config = AutoConfig.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(tokens.device).eval()
    rows = (
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "mlp.gate_proj",
        "mlp.up_proj",
    )
    styles: dict[str, Any] = {name: ColwiseParallel() for name in rows}
    styles |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, styles, src_data_rank=None)

    with WeightSync(rt, model.state_dict(), trainers=TRAINERS) as sync:
        while sync.version != options.steps:
            sync.receive(model.state_dict())
            with torch.no_grad():
                rt.device(0).send(LOGITS, model(tokens).logits, peer=TRAINERS[0]).get()


def run(name: str, folder: str, options: argparse.Namespace) -> None:
    """Trainers and workers each have a process group. Only peerlane links the two."""
    group = TRAINERS if name in TRAINERS else WORKERS
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", (TRAINERS + WORKERS).index(name) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    store = f"file://{folder}/{group[0]}.store"
    dist.init_process_group("peerlane", store, rank=group.index(name), world_size=len(group))
    mesh = init_device_mesh(device.type, (len(group),))
    tokens = AutoTokenizer.from_pretrained(options.model)(TEXT, return_tensors="pt").input_ids

    devices = [str(device).replace("cpu", "host")]
    with pl.Runtime(devices, name=name, listen=f"unix:{folder}/{name}") as rt:
        for trainer in TRAINERS if group is WORKERS else ():
            rt.add_peer(trainer, f"unix:{folder}/{trainer}")
        (train if group is TRAINERS else serve)(rt, mesh, tokens.to(device), options)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="or a folder; 3 must divide its number of key-value heads",
    )
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            spawn.Process(target=run, args=(name, folder, options), daemon=True)
            for name in TRAINERS + WORKERS
        ]
        for rank in ranks:
            rank.start()
        while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
            if any(rank.exitcode for rank in ranks):
                break
            wait(running)
    if any(rank.exitcode for rank in ranks):
        sys.exit("a rank has failed")


if __name__ == "__main__":
    main()
