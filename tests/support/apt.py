"""Installs the programs that some tests need, on a machine where the tests may do that."""

import os
import shutil
import subprocess


def install_if_root(*packages):
    if os.geteuid() == 0 and shutil.which("apt-get"):
        apt = ["apt-get", "-qy", "-o", "DPkg::Lock::Timeout=300"]
        for command in (["update"], ["install", "--no-install-recommends", *packages]):
            subprocess.run([*apt, *command], env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"}, check=False)
