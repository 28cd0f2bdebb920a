"""Under torchrun, fine-tunes a Hugging Face BERT as two pipeline stages, each sharded by FSDP2.

Nothing here is peerlane's but the name of the back end.
"""

import argparse
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import AutoModel, AutoTokenizer

import transformer

OPINIONS = ["dull", "superb", "awful", "lovely", "poor", "great", "tedious", "delightful"]
MICROBATCHES = 2


class Stage(nn.Module):
    """One half of the model. The second ends in a classifier."""

    def __init__(self, model: Any, is_first: bool) -> None:
        super().__init__()
        layers, middle = model.encoder.layer, len(model.encoder.layer) // 2
        self.embeddings = model.embeddings if is_first else nn.Identity()
        self.layers = layers[:middle] if is_first else layers[middle:]
        self.head = None if is_first else nn.Linear(model.config.hidden_size, 2)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embeddings(x)
        for layer in self.layers:
            x = layer(x)
        if self.head is not None:
            x = self.head(x.mean(1))
        return x


def train(options: argparse.Namespace, backend: str, device: torch.device) -> list[float]:
    """Each step's loss, on every rank."""
    mesh = init_device_mesh(
        device.type,
        (2, dist.get_world_size() // 2),
        mesh_dim_names=("pipeline", "data"),
        backend_override={"pipeline": backend, "data": backend},
    )
    index, replica = mesh["pipeline"].get_local_rank(), mesh["data"].get_local_rank()
    torch.manual_seed(0)
    module = Stage(AutoModel.from_pretrained(options.model), index == 0).to(device).train()
    for part in [*module.layers, module]:
        fully_shard(part, mesh=mesh["data"])
    stage = PipelineStage(module, index, 2, device, group=mesh["pipeline"].get_group())
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=nn.functional.cross_entropy)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.05)

    subject = ["film", "meal", "book", "trip"][replica % 4]
    reviews = [f"The {subject} was {opinion}." for opinion in OPINIONS]
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(reviews, padding=True, return_tensors="pt").input_ids.to(device)
    labels = torch.arange(len(reviews), device=device) % 2
    losses = torch.zeros(options.steps, device=device)
    for step in range(options.steps):
        parts: list[Tensor] = []
        schedule.step(*([tokens] if index == 0 else []), target=labels, losses=parts)
        optimizer.step()
        optimizer.zero_grad()
        if parts:
            losses[step] = torch.stack(parts).mean().detach() / mesh["data"].size()
    dist.all_reduce(losses)
    return losses.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="or a folder"
    )
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument(
        "--compare", metavar="BACKEND", help="trains on that too; losses must agree"
    )
    options = parser.parse_args()
    device = transformer.device_of_rank()
    dist.init_process_group("peerlane")
    if dist.get_world_size() % 2:
        parser.error("run it with torchrun --nproc-per-node 4")
    backends = ["peerlane", options.compare] if options.compare else ["peerlane"]
    runs = {name: train(options, name, device) for name in backends}
    is_first = dist.get_rank() == 0
    dist.destroy_process_group()
    ours = runs["peerlane"]
    for name, losses in runs.items() if is_first else ():
        print(f"{name:8}", *(f"{loss:.6f}" for loss in losses))
    if not ours[-1] < ours[0]:
        raise SystemExit("the loss must fall")
    if options.compare:
        torch.testing.assert_close(ours, runs[options.compare], rtol=0, atol=1e-5)
        if is_first:
            print(f"the losses are those of {options.compare}")


if __name__ == "__main__":
    main()
