"""One rank under two_machines.sh. Rank 0 has 192.0.2.1, .11 and .21, and rank 1 has 192.0.2.2."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import peerlane.torch

for variable in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
    os.environ.pop(variable, None)
rank = int(os.environ["RANK"])
own, other = f"192.0.2.{1 + rank}", peerlane.torch.peer(1 - rank)


def check(expected, **options):
    with peerlane.torch.init(["host"], timeout=100, **options) as rt:
        assert rt.address().startswith(f"tcp://{expected}:"), rt.address()
        device, got = rt.device(0), torch.zeros(1)
        sent = device.send(1, torch.ones(1), peer=other)
        assert device.receive(1, got, peer=other).get().route == "tcp" and got.item() == 1
        sent.wait_for(peerlane.forever)  # It may fail, if the other has left.


os.environ.update(MASTER_ADDR="192.0.2.1", MASTER_PORT="7000")
check(own)

# The launcher's name is the loopback on its own machine, as Debian's /etc/hosts has it.
os.environ.update(MASTER_ADDR=["127.0.1.1", "192.0.2.1"][rank], MASTER_PORT="7001")
check(own)

# A group that was made without the launcher's variables.
del os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
dist.init_process_group("peerlane", "tcp://192.0.2.1:7002", rank=rank, world_size=2)
check(own)
# The interfaces that NCCL and Gloo are told to use. Rank 0 has a second one.
interface, second = ["near", "far"][rank], ["192.0.2.21", own][rank]
for variable, value, expected in [
    ("GLOO_SOCKET_IFNAME", f"spare,{interface}", second),
    ("NCCL_SOCKET_IFNAME", "spa,far", second),
    ("NCCL_SOCKET_IFNAME", f"=spa,{interface}", own),
    ("NCCL_SOCKET_IFNAME", "^near", second),
    ("NCCL_SOCKET_IFNAME", "^=spare", own),
]:
    with mock.patch.dict(os.environ, {variable: value}):
        check(expected)
refused = pytest.raises(peerlane.InvalidArgument, match=f"GLOO_SOCKET_IFNAME.*{interface}")
with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="nea"), refused:
    check(own)
dist.all_reduce(total := torch.ones(1))  # Gloo takes the same address.
assert total.item() == 2
chosen = ["192.0.2.11", own][rank]
check(chosen, **({"listen": f"tcp://{chosen}:0"} if rank == 0 else {}))
os.environ["PEERLANE_HOST"] = chosen
check(chosen, tls=peerlane.Tls())
dist.barrier()
print("all reached")
