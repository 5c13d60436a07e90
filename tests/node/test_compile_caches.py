"""What one attempt has compiled is there for the next."""

import os
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from zipfile import ZipFile

import pytest

from tests.fixtures.toy import until
from tp.node import compile_caches as module
from tp.node.compile_caches import compile_caches

LOOK_UP = """
from triton.runtime.cache import FileCacheManager

cache = FileCacheManager("key")
print(sorted(cache.get_group("kernel.json") or {}))
cache.put_group("kernel.json", {"kernel.cubin": cache.put(b"code", "kernel.cubin")})
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "node").mkdir()
    (tmp_path / "run").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "node"))
    return tmp_path / "run"


def archive(run):
    return run / "compile-caches/rank_0.zip"


def compile_into(caches, name="triton/kernel"):
    (caches.root / name).parent.mkdir(exist_ok=True)
    (caches.root / name).write_bytes(os.urandom(4000))


def saved(run, *names):
    with compile_caches(run, 0, "H200") as caches:
        for name in names:
            compile_into(caches, name)
        caches.save()
    return caches


def found(run, hardware="H200"):
    with compile_caches(run, 0, hardware) as caches:
        return [str(file.relative_to(caches.root)) for file in caches.root.rglob("*") if file.is_file()]


def test_the_files_come_back_but_not_what_vllm_knows_of_one_node(run):
    caches = saved(run, "triton/kernel", "vllm/gpu_p2p_access_cache_for_0,1.json")
    assert not caches.root.exists()
    assert found(run) == ["triton/kernel"]


def test_other_hardware_starts_empty(run):
    saved(run, "triton/kernel")
    assert found(run, "B200") == []


def test_a_damaged_archive_leaves_no_file(run, capsys):
    saved(run, "triton/first", "triton/second")
    data = bytearray(archive(run).read_bytes())
    data[6000] ^= 1
    archive(run).write_bytes(data)
    assert found(run) == []
    assert "so this rank compiles anew" in capsys.readouterr().out


def test_unchanged_caches_are_not_written_again(run):
    saved(run, "triton/kernel")
    before = archive(run).stat().st_ino
    saved(run)
    assert archive(run).stat().st_ino == before


def test_they_are_saved_during_an_attempt_only_once_the_compilers_rest(run):
    with compile_caches(run, 0, "H200") as caches:
        compile_into(caches)
        caches.save_if_quiet()
        assert not archive(run).exists()
        caches.save_if_quiet()
        assert archive(run).exists()


def test_a_thread_saves_them_for_an_attempt_that_ends_with_no_warning(run, monkeypatch):
    monkeypatch.setattr(module, "_LOOK_EVERY", 0.01)
    with compile_caches(run, 0, "H200") as caches:
        compile_into(caches)
        until(archive(run).exists)
    assert found(run) == ["triton/kernel"]


def test_an_archive_is_dropped_if_a_compiler_wrote_meanwhile(run, monkeypatch):
    with compile_caches(run, 0, "H200") as caches:
        compile_into(caches)
        monkeypatch.setattr(ZipFile, "write", lambda *_: compile_into(caches, "triton/another"))
        caches.save()
    assert list(archive(run).parent.iterdir()) == []


def test_a_failed_write_is_only_a_warning(run, capsys):
    archive(run).parent.touch()
    saved(run, "triton/kernel")
    assert "so the next attempt may compile anew" in capsys.readouterr().out


def test_a_folder_that_cannot_be_made_afresh_is_not_used(run, tmp_path):
    root = saved(run).root
    root.symlink_to(tmp_path)
    with compile_caches(run, 0, "H200") as caches:
        assert caches.root != root


@pytest.mark.skipif(not any(distributions(name="triton")), reason="needs Triton")
def test_triton_finds_its_kernel_again(run):
    said = []
    for _ in range(2):
        with compile_caches(run, 0, "H200") as caches:
            env = os.environ | {"TRITON_CACHE_DIR": str(caches.root / "triton")}
            said.append(subprocess.check_output([sys.executable, "-c", LOOK_UP], env=env, text=True))
            caches.save()
    assert said == ["[]\n", "['kernel.cubin']\n"]


def test_each_rank_of_a_resumed_run_has_its_own_until_the_run_completes(toy, tp):
    run = toy.submit("local:2", steps=400, hold=2, note="compile")
    toy.reach(run, 2)
    assert tp("job", "stop", run.id).code == 0
    assert tp("job", "resume", run.id, "-s", "hold=null", "--wait").code == 0
    for rank in range(2):
        seen = toy.seen(run, rank)
        assert seen["compiled"] == f"by rank {rank} at {seen['TRITON_CACHE_DIR']}/kernel"
    assert not (run.dir / "compile-caches").exists()
