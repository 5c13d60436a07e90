"""What a rank needs of its node: a route to its peers, open files, and for a GPU a driver and a compiler."""

import json
import resource
import shutil
import subprocess
import sys
import sysconfig

import pynvml
import pytest

from tp.cluster import toolchain
from tp.errors import JobError
from tp.node.network import allow_open_files

PRINT_ENVIRONMENT = """
import json, pathlib, sys
from tp.node.placement import Placement

place = Placement(rank=0, local_rank=0, world_size=2, local_world_size=1, node="first", master=sys.argv[1])
print(json.dumps(place.environment(1, pathlib.Path(), json.loads(sys.argv[2]))))
"""
# In a network namespace of the test's own, with a management network, a fast one, and a name behind loopback.
NETWORK = """
ip link set lo up
for pair in "slow 10.1.0.1" "fast 10.2.0.1"; do
    set -- $pair "$@"
    ip link add $1 type veth peer name $1-peer && ip address add $2/24 dev $1
    ip link set $1 up && ip link set $1-peer up
    shift 2
done
exec "$@"
"""


def on_a_node(master, **env):
    isolated = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("ip") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs iproute2 and network namespaces")
    command = [*isolated, "sh", "-ec", NETWORK, "sh", sys.executable, "-c", PRINT_ENVIRONMENT, master, json.dumps(env)]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return found.get("GLOO_SOCKET_IFNAME"), found.get("VLLM_HOST_IP")


def test_gloo_takes_the_interface_that_leads_to_the_first_node():
    assert on_a_node("10.2.0.7") == ("fast", "10.2.0.1")


def test_the_first_node_whose_name_is_loopback_takes_that_to_the_last():
    assert on_a_node("0x7f.0.1.1", TP_LAST_ADDR="10.2.0.8") == ("fast", "10.2.0.1")  # 127.0.1.1, as a name would be


def test_the_profiles_interface_wins():
    assert on_a_node("10.2.0.7", GLOO_SOCKET_IFNAME="slow")[0] == "slow"


def test_a_job_raises_its_limit_on_open_files_and_has_idle_threads_sleep(toy):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    lowered = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))}
    run = toy.store.find(toy.json("submit", "toy", "--profile", "local", "--wait", **lowered)["run"])
    assert toy.seen(run)["open_files"] == hard
    assert toy.seen(run)["OMP_WAIT_POLICY"] == "passive"


def test_a_hard_limit_that_is_too_low_is_named(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    with pytest.raises(JobError, match=r"512 ranks needs 3072 open files.*allows 1024"):
        allow_open_files(512)


@pytest.mark.parametrize(
    ("cuda", "built_for", "met"),
    [(13000, "13.0", True), (13000, "12.8", True), (12080, "13.0", False), (13000, None, False)],
)
def test_the_driver_must_suit_torchs_build(monkeypatch, cuda, built_for, met):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "570.1")
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion_v2", lambda: cuda)
    assert toolchain.driver(built_for).met is met


@pytest.mark.parametrize(
    ("variables", "words"), [({"PATH": ""}, "no gcc or clang"), ({"CC": "false"}, "cannot compile")]
)
def test_a_missing_compiler_and_missing_headers_are_both_named(monkeypatch, tmp_path, variables, words):
    monkeypatch.delenv("CC", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    with pytest.raises(JobError, match=f"{words}.*\n.*Python.h"):
        toolchain.require_compiler()


@pytest.mark.slow
def test_the_doctor_checks_each_need_and_runs_vllm_at_tp2(lab, tp, monkeypatch):
    monkeypatch.setenv("CC", "false")
    checks = {check["name"]: check for check in tp("doctor", "--profile", "local:2", "--json").json()}
    assert (checks["job"]["result"], checks["doctor/vllm_tp"]["detail"]) == ("ok", "2")
    assert "cannot compile" in checks["gcc"]["detail"]
    assert "Python.h" in checks


@pytest.fixture
def cpu_torch_in_a_gpu_install(tp, monkeypatch):
    monkeypatch.setattr(toolchain, "_version", {"torch": "2.13.0+cpu", "flashinfer-python": "0.6"}.get)


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("doctor", 1),
        ("plan x --profile h200:8 --model Qwen/Qwen3-8B --verify", 2),
        ("submit x --profile h200:8 --dry-run", 0),
    ],
)
def test_a_torch_for_cpus_is_named_before_the_queue(cpu_torch_in_a_gpu_install, experiment, tp, command, code):
    experiment()
    result = tp(*command.split())
    assert result.code == code
    assert "pip install 'torch===2.13.0'" in result.out + result.err
