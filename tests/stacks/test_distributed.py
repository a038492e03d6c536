"""Several ranks, each in a process of its own. The cases are in ranks/."""

import json
import os
import socket
import subprocess
import sys

import pytest

from tests.stacks import example
from tests.support import ON_GPU

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface is named as on Linux")
on_cpus = pytest.mark.skipif(ON_GPU, reason="FSDP needs a GPU for each rank")
LOCAL = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "HF_HUB_OFFLINE": "1"}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def environment(**more):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ACCELERATE_")}
    return inherited | LOCAL | {"OMP_NUM_THREADS": "1"} | more


@pytest.fixture
def run_ranks(tmp_path, pytestconfig):
    """Many cases share their processes, since each spends longer on its imports than on any of them."""

    def run(size, backend, *selections):
        command, ranks = [sys.executable, "-m", "tests.stacks.ranks", str(tmp_path), backend, *selections], []
        world = environment(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size), MASTER_PORT=free_port())
        with (tmp_path / "log").open("w") as log:
            try:
                for rank in map(str, range(size)):
                    own = world | {"RANK": rank, "LOCAL_RANK": rank}
                    ranks.append(subprocess.Popen(command, stdout=log, stderr=log, cwd=pytestconfig.rootpath, env=own))
                codes = [rank.wait(1200) for rank in ranks]
            finally:
                for rank in ranks:
                    rank.kill()
        results = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("rank*.json"))]
        faults = "\n".join(f"{case}: {fault}" for each in results for case, fault in each.items() if fault)
        if faults or any(codes) or len(results) != size:
            pytest.fail(f"{faults}\nexit codes {codes}\n{(tmp_path / 'log').read_text()[-2000:]}", pytrace=False)

    return run


@on_cpus
def test_two_ranks_on_cpus(run_ranks):
    run_ranks(2, "gloo", "dense", "graphs", "paths:quick", "trainers:quick")


@on_cpus
@pytest.mark.exhaustive
def test_every_path_and_trainer_on_two_ranks(run_ranks):
    run_ranks(2, "gloo", "paths:rest", "trainers:rest")


@pytest.mark.gpu
def test_one_rank_on_nccl(run_ranks):
    run_ranks(1, "nccl", "dense")


@pytest.mark.gpu
def test_ddp_with_cuda_graphs_as_two_ranks_on_one_gpu(run_ranks):
    run_ranks(2, "gloo", "graphs")


@pytest.mark.gpu  # ranks/dense.py runs its training on CPUs, without paying for three more processes
def test_the_example_through_accelerate_launch(tmp_path, pytestconfig):
    launch = f"--config_file examples/fsdp2.yaml --num_processes 1 --main_process_port {free_port()}"
    command = [sys.executable, "-m", "accelerate.commands.launch", *launch.split(), "examples/distributed.py"]
    command += example.options(tmp_path)
    run = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath, env=environment())
    assert run.returncode == 0 and "liger_patch:" not in run.stderr, run.stderr[-4000:]
    example.check(tmp_path, run.stdout)
