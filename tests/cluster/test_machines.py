"""One unchanged command under torchrun, srun and Ray, and workers that hold up the job."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

import pytest
from jobs import COMMAND, assert_same_result, epochs_of, is_gone, started, until

import halograph as hg
from halograph.cluster import group, slurm
from halograph.cluster.heartbeat import Beat, Observer

ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lan"}


@pytest.fixture
def train(halograph, store, tmp_path):
    """The command's arguments. The result of one worker is in `alone`."""
    command = ["train", store, "--hidden", 8, "--epochs", 60, "--patience", 0, "--resume"]
    halograph(*command, "--out", tmp_path / "alone")
    return [*command, "--out", tmp_path / "run"]


@contextmanager
def torchruns(machines, folder, *arguments, restarts=0):
    with ExitStack() as running:
        agents = []
        for n, machine in enumerate(machines):
            options = ["--nnodes=3", f"--max-restarts={restarts}", "--rdzv-backend=c10d"]
            options += ["--rdzv-endpoint=10.66.0.1:29400", f"--local-addr=10.66.0.{n + 1}"]
            options += [f"--rdzv-conf=is_host={int(n == 0)},read_timeout=15"]
            command = [*machine, sys.executable, "-m", "torch.distributed.run", *options]
            agent = started(
                *command, *COMMAND[1:], *arguments, log=folder / f"log{n}", env=ENVIRONMENT
            )
            agents.append(running.enter_context(agent))
        yield agents


@pytest.mark.long
def test_an_elastic_job_on_three_machines_survives_a_killed_worker(machines, train, tmp_path):
    with torchruns(machines, tmp_path, *train, "--checkpoint-seconds", 0, restarts=3) as agents:
        until(lambda: epochs_of(tmp_path / "run") >= 5)
        agents[1].children()[0].kill()
        assert [agent.wait(200) for agent in agents] == [0, 0, 0]
    assert any("Resuming after" in log.read_text() for log in tmp_path.glob("log*"))
    assert_same_result(tmp_path / "run", tmp_path / "alone")


@pytest.mark.long
def test_a_cut_link_ends_every_machines_job(machines, store, tmp_path):
    endless = ["--epochs", 10**6, "--patience", 0, "--timeout", 10, "--out", tmp_path / "run"]
    # Or a torchrun that is cut off waits for 15 minutes, until the system gives its socket up.
    patience = ["sh", "-c", "echo 5 > /proc/sys/net/ipv4/tcp_retries2"]
    subprocess.run([*machines[2], *patience], check=True)
    with torchruns(machines, tmp_path, "train", store, *endless) as agents:
        until(lambda: epochs_of(tmp_path / "run") >= 5)
        workers = [agent.children()[0] for agent in agents]
        rank, start = workers[2].environ()["RANK"], time.monotonic()
        subprocess.run([*machines[2], "ip", "link", "set", "lan", "down"], check=True)
        until(lambda: all(map(is_gone, workers)), 10 + 15)
        ended = time.monotonic() - start
        assert all(agent.wait(120) for agent in agents)
    print(f"Workers ended after {ended:.0f} s, and torchrun after {time.monotonic() - start:.0f} s")
    for n, said in enumerate(["has given no sign", "has given no sign", "has not reached"]):
        assert f"Worker {rank} {said}" in (tmp_path / f"log{n}").read_text()


@pytest.mark.long
@pytest.mark.parametrize(
    ("victim", "number", "said"),
    [
        (2, signal.SIGKILL, "has died or failed"),
        (0, signal.SIGKILL, "has died or failed"),
        (1, signal.SIGSTOP, "has given no sign"),
    ],
)
def test_workers_without_a_parent_name_the_one_that_is_gone(
    machines, store, tmp_path, victim, number, said
):
    endless = ["--epochs", 10**6, "--patience", 0, "--timeout", 10, "--out", tmp_path / "run"]
    meeting = ENVIRONMENT | {"WORLD_SIZE": "3", "MASTER_ADDR": "10.66.0.1", "MASTER_PORT": "29400"}
    with ExitStack() as running:
        workers = []
        for rank, machine in enumerate(machines):
            options = {"log": tmp_path / f"log{rank}", "env": meeting | {"RANK": str(rank)}}
            worker = started(*machine, *COMMAND, "train", store, *endless, **options)
            workers.append(running.enter_context(worker))
        until(lambda: epochs_of(tmp_path / "run") >= 5)
        workers[victim].send_signal(number)
        for rank in {0, 1, 2} - {victim}:
            assert workers[rank].wait(30) == 1
            log = (tmp_path / f"log{rank}").read_text()
            assert re.search(rf"Error: Worker {victim} .*{said}", log), log


@pytest.mark.in_ci
def test_a_frozen_worker_is_named():
    def freeze():
        if hg.rank() == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        group.all_reduce_any(True)

    with pytest.raises(hg.HalographError, match="Worker 1 has given no sign of life for 8 s"):
        hg.launch(freeze, workers=2, timeout=8)


@pytest.mark.parametrize(
    ("second", "fault"),
    [
        (lambda beat: Beat(beat, None), "Worker 1 has kept the others waiting for 5 s"),
        (lambda beat: Beat(beat, 3), "All workers have waited"),
        (lambda beat: Beat(0, 3), "Worker 1 has given no sign"),
        (lambda beat: None, "Worker 1 has given no sign"),
    ],
)
def test_who_holds_up_a_worker_that_waits(second, fault):
    observer = Observer(2, 5)
    faults = [observer.look([Beat(beat, 7), second(beat)]) for beat in range(6)]
    assert not any(faults[:4])
    assert fault in faults[-1]


def test_workers_that_move_on_or_are_done_are_no_fault():
    observer = Observer(2, 5)
    assert not any(observer.look([Beat(beat, beat), Beat(0, None, True)]) for beat in range(20))


def test_workers_say_what_differs_between_them(run):
    with pytest.raises(hg.HalographError, match=r"different options \(lr: 0 and 1\)"):
        run(lambda: group.require_same("options", {"seed": 0, "lr": hg.rank()}), workers=2)


def test_sruns_variables_on_several_machines(monkeypatch):
    given = {"JOB_ID": "7", "STEP_ID": "0", "STEP_NUM_TASKS": "7", "PROCID": "6", "LOCALID": "0"}
    given |= {"NODEID": "3", "STEP_TASKS_PER_NODE": "2(x3),1", "STEP_NODELIST": "a[08-09,12]b,c"}
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": value for name, value in given.items()})
    names = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    assert [slurm.variables()[name] for name in names] == ["6", "7", "1", "a08b"]
    os.environ["SLURM_STEP_ID"] = str(0xFFFFFFFA)  # An interactive shell.
    assert slurm.variables() == {}


@pytest.mark.long
@pytest.mark.skipif(not find_spec("ray"), reason="needs the extra `ray`")
def test_ray_train_gives_the_one_worker_result(machines, train, tmp_path):
    # The namespace keeps Ray's search for its address, and for a cloud, off the network.
    ray = [sys.executable, "-m", "halograph.ray", "--workers", 2, "--storage", tmp_path / "ray"]
    environment = ENVIRONMENT | {"RAY_USAGE_STATS_ENABLED": "0", "GLOO_SOCKET_IFNAME": "lo"}
    with started(
        *machines[0], *ray, *COMMAND[1:], *train, log=tmp_path / "log", env=environment
    ) as job:
        assert job.wait(280) == 0, (tmp_path / "log").read_text()
    assert '"workers": 2' in (tmp_path / "run/summary.json").read_text()
    assert_same_result(tmp_path / "run", tmp_path / "alone")


SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(10.66.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=10.66.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("slurmctld"), reason="needs SLURM and MUNGE")
def test_srun_gives_the_one_worker_result(machines, train, tmp_path):
    host, key = os.uname().nodename.partition(".")[0], tmp_path / "key"
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(host=host, folder=tmp_path))
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # Unused; v2 needs systemd.
    key.write_bytes(os.urandom(64))
    files = [f"--{name}-file={tmp_path}/{name}" for name in ("key", "pid", "seed")]
    munge = ["munged", "--foreground", "--force", f"--socket={tmp_path}/munge", *files]
    environment = ENVIRONMENT | {"SLURM_CONF": str(tmp_path / "slurm.conf")}
    with ExitStack() as running:

        def start(name, *arguments):
            command = [*machines[0], name, *arguments]
            return running.enter_context(
                started(*command, log=tmp_path / f"{name}.log", env=environment)
            )

        start(*munge)
        until((tmp_path / "munge").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        job = start("srun", "--ntasks=2", "--kill-on-bad-exit", *COMMAND, *train)
        assert job.wait(200) == 0, (tmp_path / "srun.log").read_text()
    assert '"workers": 2' in (tmp_path / "run/summary.json").read_text()
    assert_same_result(tmp_path / "run", tmp_path / "alone")
