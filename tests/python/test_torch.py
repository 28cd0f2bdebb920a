import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import peerlane as pl
from programs import python, reserved_port, script, torchrun

HERE = Path(__file__).parent
EXAMPLES = HERE.parent.parent / "tools/examples/torch"
pytestmark = pytest.mark.usefixtures("prefers_gpu")


def test_tensors_as_they_are(rt):
    weight, got = torch.randn(3, 5, requires_grad=True), torch.zeros(5, 3)
    rt.device(0).send(1, weight.T)
    rt.device(1).receive(1, got).wait()
    assert torch.equal(got, weight.T)
    with pytest.raises(pl.InvalidArgument, match="resolve_conj"):
        rt.device(0).send(1, torch.ones(2, dtype=torch.cfloat).conj())


@pytest.mark.parametrize("end,status", [("killed", -9), ("raises", 1)])
def test_the_back_end_has_tags_and_names_a_lost_rank(end, status):
    with reserved_port() as port:
        env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
        command = [sys.executable, HERE / "ranks.py", end]
        with subprocess.Popen(command, env=env | {"RANK": "1"}) as last:
            try:
                python(HERE / "ranks.py", end, env=env | {"RANK": "0"})
                assert last.wait() == status
            finally:
                last.kill()


def test_the_back_end_s_scenarios():
    assert "all ran" in python(HERE / "scenarios.py")


@pytest.mark.parametrize("scenarios", ["groups.py", "point_to_point.py", "training.py"])
def test_the_back_end_serves_whole_jobs(scenarios):
    assert "all ran" in python(HERE / scenarios)


def test_on_a_gpu_collectives_are_nccl_s_where_it_takes_the_ranks(needs_gpu):
    assert "all ran" in python(HERE / "training.py", "--nccl")


def test_pytorch_s_own_suite():
    passed = int(
        re.search(r"(\d+) passed, 0 failed", python(HERE / "torch_suite.py", "--jobs=4"))[1]
    )
    assert passed >= 112  # As many as 2.11 has for CPUs; later releases have more.


@pytest.mark.slow
def test_a_model_of_hugging_face_s_trains_as_on_gloo():
    on_cpus = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    arguments = EXAMPLES / "fine_tune.py", "--steps=4", "--compare=gloo"
    assert "those of gloo" in torchrun(4, *arguments, env=on_cpus)


@pytest.mark.slow
@pytest.mark.parametrize("how,machines,counts", [("restart", "2", [0, 1]), ("grow", "1:2", [0, 0])])
def test_torchrun_s_next_round_meets(how, machines, counts, tmp_path, monkeypatch):
    if how == "grow":  # Else torchrun's new agent never learns of the store, and starts no worker.
        monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    with reserved_port() as port, contextlib.ExitStack() as stack:

        def agent(is_host):
            command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={machines}"]
            command += ["--max-restarts=1", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
            command += [f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=test"]
            command += [f"--rdzv-conf=is_host={is_host},last_call_timeout=1"]
            command += [HERE / "elastic.py", how, tmp_path]
            process = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(process.terminate)
            return process

        agents = [agent(1)]
        while how == "grow" and not (tmp_path / "begun").exists() and agents[0].poll() is None:
            time.sleep(0.1)
        agents.append(agent(0))
        said = sorted(each.communicate(timeout=200)[0] for each in agents)
    assert said == [f"got 2 after {count} restarts\n" for count in counts]


def test_on_a_gpu_the_back_end_s_wait_orders_a_stream(needs_gpu):
    assert "all ran" in python(HERE / "stream_waits.py")


@pytest.mark.parametrize("expandable", [False, True])
def test_on_a_gpu_the_back_end_s_transfers_are_captured(needs_gpu, expandable):
    env = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    assert "all ran" in python(HERE / "captures.py", env=env)


def test_captured_pipeline_stages_give_the_eager_values(needs_gpu):
    captured = EXAMPLES.parent.parent / "bench/rivals/captured.py"
    output = python(captured, "--ways", "eager", "captured", "--steps", "20")
    assert output.count(" 0 of 20 steps differ") == 6


def test_the_comparison_with_rivals_checks_its_bytes():
    compare = EXAMPLES.parent.parent / "bench/rivals/compare.py"
    output = python(compare, "wrapped", "--works", "4K", "blocks", "--seconds", "0")
    assert output.count(" us to prepare") == 2


def test_ranks_on_two_machines_choose_addresses_that_reach_each_other():
    command = [HERE / "two_machines.sh", sys.executable, HERE / "addresses.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    if done.returncode == 77:
        pytest.skip("network namespaces cannot be made")
    assert done.returncode == 0 and done.stdout.count("all reached") == 2, done.stderr


def test_a_subgroup_names_ranks_as_the_world_does():
    assert "it was named" in torchrun(3, HERE / "subgroup.py")


def test_other_back_ends_are_left_alone():
    script(
        """
        import sys, torch, torch.distributed as dist
        dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
        assert dist.group.WORLD.name() == "gloo" and "peerlane" not in sys.modules
        group, got = dist.new_group(backend="peerlane"), torch.zeros(1)
        dist.isend(torch.ones(1), 0, group=group)
        assert dist.irecv(got, 0, group=group).get_future().wait()[0].item() == 1
        # The compiler may come after the group.
        assert "torch._dynamo" not in sys.modules
        def size(x):
            return x * len(dist.get_process_group_ranks(group)) + dist.get_group_rank(group, 0)
        size = torch.compile(size, backend="eager", fullgraph=True)
        assert size(got).item() == 1
        """,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
    )


def test_1f1b_in_one_process():
    assert "of one device" in python(EXAMPLES / "one_f_one_b.py")


@pytest.mark.parametrize("example", ["one_f_one_b.py", "pipelining.py"])
def test_under_torchrun(example):
    assert "of one device" in torchrun(2, EXAMPLES / example)


def test_the_pipeline_s_baselines_train_alike():
    output = torchrun(2, EXAMPLES.parent.parent / "bench/pipeline_bench.py", "--steps", "4")
    assert output.count("of one device") == output.count("ms a step") >= 2
