"""The command that starts a Python in a sandbox."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from tp.errors import InputError

IMAGE, MOUNTS = "TP_SANDBOX_IMAGE", "TP_SANDBOX_MOUNTS"
"""A profile's keys sandbox_image and sandbox_mounts set these."""
FIX = "install bubblewrap, or name an Apptainer image in the profile's sandbox_image; see docs/code.md"
_VARIABLES = {
    "PATH": "/usr/local/bin:/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUTF8": "1",
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
}
# Not all of /usr, under which some sites keep their users' files.
_SYSTEM = ("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", "/etc/alternatives")


def python_command(unconfined: bool) -> tuple[list[str], dict[str, str], list[str]]:
    """The command up to Python's options, its environment, and the folders of the packages that it may import."""
    mounts = [os.path.expanduser(one) for one in os.environ.get(MOUNTS, "").split(":") if one]
    if (image := os.environ.get(IMAGE)) and not unconfined:
        return _apptainer(os.path.expanduser(image), mounts), _for_apptainer(), []
    python = [os.path.realpath(sys.executable), "-S"]
    packages = list(dict.fromkeys(sysconfig.get_path(name) for name in ("purelib", "platlib")))
    prefix = [os.path.realpath(Path(sys.base_prefix, name)) for name in ("lib", "lib64")]
    variables = _VARIABLES | {"LD_LIBRARY_PATH": ":".join([*prefix, *mounts])}
    if unconfined:
        return python, variables, packages
    return [*_bubblewrap([*_SYSTEM, python[0], *prefix, *packages, *mounts]), *python], variables, packages


def _bubblewrap(readable: list[str]) -> list[str]:
    """Only options of version 0.4, which RHEL 8 has."""
    command = [_program("bwrap"), "--unshare-all", "--as-pid-1", "--die-with-parent", "--new-session"]
    command += ["--cap-drop", "ALL", "--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    for path in dict.fromkeys(filter(os.path.exists, readable)):
        command += ["--ro-bind", path, path]
    return [*command, "--remount-ro", "/", "--chdir", "/tmp", "--"]


def _apptainer(image: str, mounts: list[str]) -> list[str]:
    command = [_program("apptainer", "singularity"), "--silent", "exec", "--containall", "--no-init", "--pwd", "/tmp"]
    command += ["--net", "--network", "none", "--no-mount", "home,cwd,hostfs,bind-paths,sys", "--drop-caps", "ALL"]
    command += [f"--env={name}={value}" for name, value in _VARIABLES.items() if name != "PATH"]
    return [*command, *(f"--bind={one}:{one}:ro" for one in mounts), image, "python3"]


def _for_apptainer() -> dict[str, str]:
    """Its own variables, such as APPTAINER_BIND, would bring the job's files in."""
    return {name: os.environ[name] for name in ("PATH", "HOME", "USER", "TMPDIR") if name in os.environ}


def _program(*names: str) -> str:
    """It is also found beside Python, as in a conda environment that was not activated."""
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    for name in names:
        if found := shutil.which(name, path=path):
            return found
    raise InputError(f"no sandbox can start, since {names[0]} is not installed here; {FIX}")
