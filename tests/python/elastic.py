"""A worker of test_torch.py's two agents. Its first round ends as argv[1] says."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

how, folder = sys.argv[1], Path(sys.argv[2])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
is_first_round = not (folder / "begun").exists()
if not is_first_round and rank == 0:
    time.sleep(1)  # Meanwhile, the other finds only what the first round has left in the store.
dist.init_process_group("peerlane", timeout=timedelta(seconds=60))
dist.all_reduce(total := torch.ones(1))
dist.barrier()
if is_first_round:
    if rank == size - 1:
        (folder / "begun").touch()
        if how == "restart":
            os._exit(1)  # Only its own agent counts this.
    time.sleep(200)  # Its agent ends it.
(dist.recv if rank else dist.send)(got := total * (1 - rank), 1 - rank)
print(f"got {got.item():g} after {os.environ['TORCHELASTIC_RESTART_COUNT']} restarts")
dist.destroy_process_group()
