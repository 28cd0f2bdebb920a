"""Under torchrun with three ranks: a group of the last two, of which one leaves."""

import pytest
import torch
import torch.distributed as dist

dist.init_process_group("peerlane")
group, x = dist.new_group([1, 2]), torch.full([1], float(dist.get_rank()))
if dist.get_rank() > 0:
    dist.barrier(group)
if dist.get_rank() == 2:
    dist.send(x, 1, group)
if dist.get_rank() == 1:
    dist.recv(x, 2, group)
    assert x.item() == 2
    with pytest.raises(RuntimeError, match="rank2"):
        dist.recv(x, 2, group)
    print("it was named")
