"""Jobs under a real Slurm of one node. Scripts for GPUs and for several nodes are only read."""

import getpass
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import assert_counts_add_up, lines, need, summary, wait_for, write
from mlflow import MlflowClient
from shapes import shaped

from rlexp.launch.sweep import submitit

pytestmark = pytest.mark.outside

CONF = """
    ClusterName=test
    SlurmctldHost={host}(127.0.0.1)
    SlurmUser={user}
    AuthInfo=socket={state}/munge.socket
    CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
    ProctrackType=proctrack/linuxproc
    SelectType=select/cons_tres
    SelectTypeParameters=CR_CPU
    SlurmdParameters=config_overrides
    SchedulerParameters=batch_sched_delay=0,sched_interval=1
    StateSaveLocation={state}
    SlurmdSpoolDir={state}/spool
    SlurmctldPidFile={state}/slurmctld.pid
    SlurmdPidFile={state}/slurmd.pid
    NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
    PartitionName=main Nodes={host} Default=YES State=UP
"""
# It waits in step 2 for as long as the file `hold` is there. It finds that beside itself, through the snapshot's link.
REWARD = """
    import os, time
    from lib.marks import MARK

    def digits(completions, trainer_state):
        while trainer_state.global_step == 1 and os.path.exists(os.path.join(os.path.dirname(__file__), "hold")):
            open("held", "w").close()
            time.sleep(0.1)
        return [MARK + sum(map(str.isdigit, str(text))) for text in completions]
"""


def say(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="module")
def slurm(offline):
    need(shutil.which("slurmctld") and shutil.which("munged"), "Slurm is not installed: apt install slurm-wlm munge")
    with ExitStack() as stack:
        state = stack.enter_context(tempfile.TemporaryDirectory())  # short, as it holds sockets
        conf = write(f"{state}/slurm.conf", CONF.format(host=socket.gethostname(), user=getpass.getuser(), state=state))
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", str(conf))
        Path(state, "key").write_bytes(os.urandom(128))
        munge = [f"--{name}={state}/munge.{name}" for name in ("socket", "pid-file", "seed-file")]
        for daemon in (
            ["munged", "-F", "-f", f"--key-file={state}/key", *munge],
            ["slurmctld", "-D"],
            ["slurmd", "-D"],
        ):
            stack.callback(stack.enter_context(subprocess.Popen(daemon)).terminate)
            wait_for(Path(state, "munge.socket").exists, 20)
        wait_for(lambda: say("sinfo", "-h", "-o", "%t") == "idle", 60)
        yield
        say("scancel", "--partition=main")
        wait_for(lambda: not say("squeue", "-h"), 60)


@pytest.fixture
def job(tiny, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    write("grade.py", REWARD)
    write("lib/marks.py", "MARK = 100")
    write("mine/cluster/here.yaml", "gpus_per_node: 0\ncpus: 1\npartition: main\nsetup: [export OMP_NUM_THREADS=1]")
    return ["--config-dir", "mine", "cluster=here", f"model.name={tiny}", "reward=grade.py:digits"]


def runs_in(store):
    client = MlflowClient(f"sqlite:///{Path(store).resolve()}")
    return client.search_runs([client.get_experiment_by_name("rlexp").experiment_id])


@pytest.mark.parametrize("how", ["requeue", "out of time"])
def test_the_debug_script_runs_to_the_end_through_a_requeue_on_the_code_as_it_was(rlexp, slurm, job, how):
    Path("hold").touch()
    done = rlexp("slurm", *job, "profile=debug", "trainer.steps=500", "output_dir=my run", f"submit={how != 'requeue'}")
    assert done.status == 0, done.err
    write("lib/marks.py", "MARK = 0")
    number = say("sbatch", "--parsable", write("job.sh", done.out)) if how == "requeue" else done.out.split()[2][:-1]
    if how != "requeue":
        assert "has not ended" in rlexp("slurm", *job, "output_dir=my run").err
    wait_for(Path("my run/slurm/code/held").exists, 200)
    say("scontrol", "requeue", number) if how == "requeue" else say("scancel", "--batch", "--signal=USR1", number)
    wait_for(lambda: say("squeue", "-h", "-o", "%T") == "PENDING")
    assert (summary("my run")["status"], summary("my run")["steps"]) == ("interrupted", 1)
    os.remove("hold")
    time.sleep(3)  # Slurm refuses a start in the second that it revoked the last one
    say("scontrol", "update", f"JobId={number}", "StartTime=now")
    wait_for(lambda: not say("squeue", "-h"), 200)
    assert "JobState=COMPLETED" in say("scontrol", "show", "job", number)
    assert "Resuming at step 1" in Path(f"my run/slurm/{number}.log").read_text()
    assert [(line["step"], line["reward/mean"] >= 100) for line in lines("my run/metrics.jsonl")] == [
        (1, True),
        (2, True),
    ]
    assert_counts_add_up("my run")
    assert ([run.info.status for run in runs_in("my run/mlflow.db")], Path("outputs").exists()) == (["FINISHED"], False)


def test_a_sweep_goes_out_through_submitit(rlexp, slurm, job, tiny, monkeypatch):
    monkeypatch.setattr(submitit, "POLL_SECONDS", 1)
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.timeout_min=30"]
    done = rlexp(
        "-m", *job, f"model.name={tiny},./missing", *launcher, "trainer.steps=2", "eval.tasks=4", "output_dir=sweep"
    )
    assert (done.status, summary("sweep/0")["status"]) == (1, "done"), done.out + done.err
    assert re.search(r"1 of 2 jobs failed:\nJob 1 .*config.json", done.err)
    assert "--time=30" in next(Path("sweep/slurm").glob("*/*_submission.sh")).read_text()
    assert "/sweep/slurm/code/grade.py" in Path("sweep/0/config.yaml").read_text()
    assert len(runs_in("sweep/0/mlflow.db")) == 1
    copied = {run.info.run_name: run for run in runs_in("outputs/mlflow.db")}
    assert (len(copied), copied["model.name=./missing"].info.status) == (3, "FAILED")
    assert copied[f"model.name={tiny}"].data.metrics["reward/mean"] == lines("sweep/0/metrics.jsonl")[-1]["reward/mean"]


@pytest.mark.slow
def test_the_script_for_two_nodes_starts_a_real_ray_under_a_stand_in_for_srun(rlexp, offline, job):
    subprocess.run(["ip", "addr", "add", "10.9.9.9/32", "dev", "lo"], check=True)
    write("bin/hostname", "#!/bin/sh\necho 127.0.1.1 10.9.9.9").chmod(0o755)
    write("bin/srun", '#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done; exec "$@"').chmod(0o755)
    done = rlexp("slurm", *job, "profile=debug", "cluster.nodes=2", "runtime=ray", "output_dir=run")
    env = os.environ | {"PATH": f"{Path.cwd()}/bin:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURMD_NODENAME": "a"}
    with subprocess.Popen(["bash", write("job.sh", done.out)], env=env, start_new_session=True) as script:
        try:
            assert script.wait(400) == 0
        finally:
            os.killpg(script.pid, signal.SIGTERM)  # as Slurm does at a job's end
    assert (summary()["status"], summary()["steps"]) == ("done", 2)


def test_a_job_that_slurm_refuses_says_why(rlexp, slurm, job):
    done = rlexp("slurm", *job, "cluster.partition=none", "submit=true")
    assert (done.status, "invalid partition" in done.err.lower()) == (2, True)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("", ["--nodes=1", "--gres=gpu:1", "--time=24:00:00", "--requeue"]),
        ("profile=debug cluster.debug_partition=quick", ["--time=00:30:00", "--partition=quick"]),
        (
            "backend.gpus=2 sampler.gpus=2 cluster.gpu_type=h100",
            ["--nodes=1", "--gres=gpu:h100:4", "--cpus-per-task=32"],
        ),
        ("backend.gpus=8 sampler.gpus=12 runtime=ray", ["--nodes=3\n", "--gres=gpu:8", "srun --nodes=2 ", "--head"]),
        ("cluster.sbatch={exclusive:true} cluster.offline=true", ["#SBATCH --exclusive\n", "HF_HUB_OFFLINE=1"]),
    ],
)
def test_a_script_asks_for_what_the_layout_needs(rlexp, monkeypatch, layout, expected):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    done = rlexp("slurm", "dry_run=true", *layout.split())
    assert ([part for part in expected if part not in done.out], os.listdir()) == ([], []), done.err
    assert subprocess.run(["bash", "-n"], input=done.out, text=True).returncode == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("backend.gpus=16", "Set runtime=ray"),
        ("backend.gpus=16 cluster.nodes=1", "need 2 nodes"),
        ("backend.gpus=1 cluster=cpu", "gpus_per_node is 0"),
        ("cluster.time=14400", "HH:MM:SS"),
        ("cluster.time=00:02:00", "only requeue"),
        ("cluster.sbatch.nodes=2", "Use cluster.nodes"),
        ("sampler.gpus=16 sampler.tensor_parallel=16 runtime=ray", "cannot span nodes"),
        ("profile=quick", "'full' or 'debug'"),
        ("-m seed=0,1", "submitit_slurm"),
        ("", "SQLite file"),
    ],
)
def test_a_job_that_cannot_work_is_refused(rlexp, words, message):
    done = rlexp("slurm", *words.split())
    assert (done.status, message in done.err, os.listdir()) == (2, True, []), done.err


def test_a_snapshot_copies_code_and_links_the_rest(rlexp, job, tmp_path_factory):
    outside = write(tmp_path_factory.mktemp("other") / "method.py", "def keep(rewards): return True")
    for name in (".env", "my_secrets.py", "data/rows.csv", "env/pyvenv.cfg", "env/lib/big.py"):
        write(name, "x")
    write("theirs/slurm/job.sh", "mine")
    assert "not rlexp's" in rlexp("slurm", *job, "output_dir=theirs").err
    for _ in range(2):  # printing again replaces it
        assert rlexp("slurm", *job, f"trainer.filter={outside}:keep", "output_dir=run").status == 0
    copies = {
        str(file.relative_to("run/slurm")) for file in Path("run/slurm").glob("code*/**/*") if not file.is_symlink()
    }
    assert {name for name in copies if not name.startswith("code-")} == {
        "code/grade.py",
        "code/lib",
        "code/lib/marks.py",
    }
    assert Path("run/slurm/code/data/rows.csv").read_text() == "x"
    copy = json.loads(Path("run/slurm/job.json").read_text())["config"]["trainer"]["filter"].removesuffix(":keep")
    assert (Path(copy).is_relative_to(Path.cwd()), Path(copy).read_text()) == (True, outside.read_text())


def test_a_job_on_gpus_asks_for_the_host_memory_of_its_model(rlexp):
    def asked(size, *more):
        done = rlexp(
            "slurm", shaped(size), "backend.gpus=8", "backend.parallel=fsdp", "tracker=none", "dry_run=true", *more
        )
        return [line.removeprefix("#SBATCH --") for line in done.out.splitlines() if line.startswith("#SBATCH --mem")]

    assert asked("7b") == ["mem=283G"]
    assert asked("32b", "sampler.tensor_parallel=8") == ["mem=371G"]
    assert asked("7b", "cluster.memory_gb=100") == ["mem=100G"]
    assert asked("7b", "cluster.sbatch.mem-per-cpu=4G") == ["mem-per-cpu=4G"]
    assert asked("7b", "cluster.sbatch.mem=false") == []
