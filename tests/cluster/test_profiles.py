import sys
from types import SimpleNamespace

import pynvml
import pytest
import yaml

from tp.cluster.detect import starter_profiles
from tp.cluster.durations import parse_duration, warning_lead
from tp.cluster.gpus import visible_gpus
from tp.cluster.profiles import find_profile
from tp.cluster.site import Site
from tp.errors import InputError, JobError
from tp.node.monitor import Monitor, check_gpus
from tp.node.placement import Placement
from tp.runs.files import read_lines
from tp.runs.records import Launch


@pytest.fixture
def cards(monkeypatch):
    """NVML, as on a node with four H100s of which none reports its power."""

    def no_power(handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    calls = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 4,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetName": lambda handle: "NVIDIA H100",
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=79.6 * 2**30, used=handle * 2**30),
        "nvmlDeviceGetUtilizationRates": lambda handle: SimpleNamespace(gpu=90),
        "nvmlDeviceGetPowerUsage": no_power,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("spec", "shape"), [("h200:4", (1, 4)), ("h200:16", (2, 8)), ("h100", (1, 8)), ("cpu", (1, 1)), ("cpu:2", (1, 2))]
)
def test_a_count_is_devices_in_all(spec, shape):
    profile = find_profile(spec, None)
    assert (profile.nodes, profile.devices_per_node) == shape


@pytest.mark.parametrize(
    ("spec", "fix"),
    [
        ("h200:12", "h200:8 or h200:16"),
        ("h20:8", "did you mean h200"),
        ("h200:0", "NAME:COUNT"),
        ("../x", "NAME:COUNT"),
    ],
)
def test_a_bad_profile_names_the_fix(spec, fix):
    with pytest.raises(InputError, match=fix):
        find_profile(spec, None)


@pytest.mark.parametrize(
    ("text", "hours"),
    [("12:00:00", 12), ("90m", 1.5), ("12h", 12), ("1-00:00:00", 24), ("1h30m", 1.5), ("90", 1.5), ("2-12", 60)],
)
def test_times_as_slurm_and_people_write_them(toy, text, hours):
    (toy.root / "profiles/p.yaml").write_text(f"time: {text}\n")
    assert parse_duration(find_profile("p", toy.root).site.time) == hours * 3600


def test_the_lead_shrinks_with_the_limit():
    assert [warning_lead(300, limit) for limit in (None, 14400, 240, 2)] == [300, 300, 60, 1]


def test_lab_inherits_site_inherits_built_in(toy, tp, tmp_path, monkeypatch):
    (tmp_path / "h200.yaml").write_text("inherits: h200\naccount: 010\nenv: {A: no, B: 1}\nconfig: {steps: 7, rate: 2}")
    monkeypatch.setenv("TP_PROFILE_PATH", str(tmp_path))
    toy.profile("h200", inherits="h200", env={"B": "2"}, config={"rate": 5})
    profile = find_profile("h200", toy.root)
    assert (profile.site.account, profile.site.gres, profile.env) == ("010", "gpu:h200", {"A": "no", "B": "2"})
    assert [layer.to_data() for layer in profile.config] == [{"steps": 7, "rate": 2}, {"rate": 5}]
    assert {row["name"]: row["account"] for row in tp("profiles", "--json").json()}["h200"] == "010"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("inherits: p", "circle"),
        ("inherits: h2oo", "unknown profile h2oo"),
        ("partiton: a", "p.yaml:1: unknown key partiton; did you mean partition"),
        ("partition: a --hold", "not a Slurm name"),
        ('constraint: "a\\n#SBATCH --hold"', "one line"),
        ("sbatch: [--time=5]", "use the key time"),
        ("sbatch: [-N 4]", "--name=value"),
        ("env: {HF_TOKEN: abc}", "export it in your shell"),
        ("env: {'A;id': b}", "name of an environment variable"),
        ("memory_per_device: 100", "such as 4000M"),
        ("time: soon", "write 90m"),
        ("", "is empty"),
        ("config: 3", "a mapping"),
        ("device: auto", "scheduler: local"),
    ],
)
def test_a_bad_profile_file_is_one_line(toy, tp, text, words):
    (toy.root / "profiles/p.yaml").write_text(text)
    code, out, err = tp("submit", "toy", "--profile", "p", "--dry-run")
    assert (code, out, err.count("\n")) == (2, "", 1) and words in err and "p.yaml" in err


def test_local_takes_the_visible_gpus(cards, monkeypatch):
    assert (find_profile("local", None).device, find_profile("local", None).devices) == ("cuda", 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,9,0")
    with pytest.raises(InputError, match="only 2 GPUs"):
        find_profile("local:3", None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert find_profile("local:3", None).device == "cpu"


def test_a_node_is_checked_against_the_profile_and_logged(cards, tmp_path, monkeypatch):
    launch = Launch(time=0, user="u", profile="p:4", device="cuda", nodes=1, devices_per_node=4, device_memory_gib=80)
    check_gpus(launch, visible_gpus())
    with pytest.raises(JobError, match="expects GPUs of 140 GiB, and this node has NVIDIA H100"):
        check_gpus(launch.but(device_memory_gib=140), visible_gpus())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    with pytest.raises(JobError, match="a rank sees 1"):
        check_gpus(launch, visible_gpus())
    monitor = Monitor(tmp_path / "node.jsonl", visible_gpus())
    monkeypatch.setattr("tp.node.monitor.time.monotonic", lambda: sys.float_info.max)
    monitor.tick()
    assert next(read_lines(tmp_path / "node.jsonl"))["gpus"] == [{"memory_gib": 2, "utilization": 90}]


@pytest.mark.gpu
def test_nvml_reads_a_real_card():
    if not (gpus := visible_gpus()):
        pytest.skip("no GPU")
    assert gpus[0].memory_gib > 1 and "NVIDIA" in gpus[0].name


@pytest.mark.parametrize(
    ("cores", "env", "threads"),
    [
        (4, {}, 2),  # a job that was given 4 of the node's 128 cores
        (4, {"SLURM_CPU_BIND_LIST": "0x0F,0xF0", "SLURM_CPUS_PER_TASK": "4"}, 4),
        (4, {"SLURM_CPU_BIND_LIST": "0x0F,0x0F"}, 2),
        (128, {"SLURM_CPUS_PER_TASK": "8"}, 8),  # a site that binds nothing
        (1, {}, 1),
    ],
)
def test_threads_come_from_the_affinity(cores, env, threads):
    place = Placement(rank=0, local_rank=0, world_size=4, local_world_size=2, node="n", master="10.0.0.1")
    assert place.threads(cores, env) == threads


def test_starter_profiles_from_a_mixed_cluster():
    sinfo = """\
a1|gpu*|up|2-00:00:00|gpu:a100_80gb:4(S:0-1,3),shard:32|64|512000
a2|gpu*|up|2-00:00:00|gpu:a100_80gb:4(S:0-1,3),shard:32|64|512000
a1|debug|up|30:00|gpu:a100_80gb:4(S:0-1,3)|64|512000
o1|old|up|infinite|gpu:2|16|1
c1|batch|up|infinite|(null)|128|256000
x1|closed|down|infinite|gpu:h100:8|128|256000
"""
    found = {name: Site(**yaml.safe_load(text)) for name, text in starter_profiles(sinfo).items()}
    assert set(found) == {"a100_80gb", "a100_80gb-debug", "gpu", "cpu"}
    main = found["a100_80gb"]
    assert (main.gres, main.devices_per_node, main.device_memory_gib, main.cpus_per_device) == (
        "gpu:a100_80gb",
        4,
        80,
        16,
    )
    assert (found["a100_80gb-debug"].time, found["gpu"].gres, found["gpu"].memory_per_device) == (
        "00:30:00",
        "gpu",
        None,
    )
    assert (found["cpu"].partition, found["cpu"].device) == ("batch", "cpu")


@pytest.mark.parametrize(
    ("spec", "shape"),
    [
        ("train=h200:8,rollout=h200:8", (2, 8, 8)),
        ("rollout=h200,train=h200:16", (3, 8, 8)),
        ("train=h200:2,rollout=h200:14", (2, 8, 14)),
        ("train=local,rollout=local:2", (1, 3, 2)),
    ],
)
def test_a_rollout_pool_shares_the_allocation(spec, shape):
    profile = find_profile(spec, None)
    assert (profile.nodes, profile.devices_per_node, profile.samplers) == shape
    assert find_profile(profile.spec, None) == profile


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("train=h200:8", "give one profile, or two as in"),
        ("h200:8,h200:8", "give one profile, or two as in"),
        ("train=h200,sample=h200", "give one profile, or two as in"),
        ("train=h200,rollout=h100", "use h200 for both"),
        ("train=h200:8,rollout=h200:4", "use h200:8 or h200:16 in all"),
        ("train=h200:8,rollout=h200:0", "at least 1 device"),
    ],
)
def test_a_wrong_pool_is_refused(spec, message):
    with pytest.raises(InputError, match=message):
        find_profile(spec, None)
