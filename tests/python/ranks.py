"""One rank of test_torch.py's group. The last rank ends as argv[1] says."""

import os
import signal
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

dist.init_process_group("peerlane")
rank, where = dist.get_rank(), "cuda" if torch.cuda.is_available() else "cpu"
mine = [torch.full((4, 2), 10.0 * rank + tag, device=where) for tag in range(2)]
theirs = [torch.zeros(2, 4, device=where).T for _ in range(2)]
operations = [dist.P2POp(dist.isend, mine[tag], 1 - rank, tag=tag) for tag in (0, 1)]
operations += [dist.P2POp(dist.irecv, theirs[tag], 1 - rank, tag=tag) for tag in (1, 0)]
for work in dist.batch_isend_irecv(operations):
    assert work.wait() and (where == "cuda" or work.is_completed())
assert [tensor.unique().item() for tensor in theirs] == [10 * (1 - rank), 10 * (1 - rank) + 1]
dist.all_reduce(total := mine[1].clone())
assert total.unique().item() == 12
store = dist.distributed_c10d._get_default_store()
never = dist.irecv(theirs[0], 1) if rank == 0 else None
dist.barrier()
if rank == 0:
    dist.isend(mine[0], 1).wait(timedelta(seconds=60))
    store.set("sent", "")
    with pytest.raises(RuntimeError, match="rank1"):
        never.wait(timedelta(seconds=60))
else:
    dist.recv(theirs[0], 0)
    dist.isend(mine[0], 0, tag=5)  # Left pending.
    store.wait(["sent"])  # A send that has not heard of its arrival fails with its peer.
    if sys.argv[1] == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    raise ValueError("a bug in the model")
