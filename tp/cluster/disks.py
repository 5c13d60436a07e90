"""The file system under a folder, and how far its free space can be believed."""

import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil

_NODE_LOCAL = {"tmpfs", "ext2", "ext3", "ext4", "xfs", "btrfs", "overlay"}
_QUOTA_COMMANDS = {
    "lustre": "lfs quota -h -u $USER {folder}",
    "gpfs": "mmlsquota --block-size auto",
    "beegfs": "beegfs-ctl --getquota --uid $USER",
    "nfs": "quota -s",
    "nfs4": "quota -s",
}
_OTHER_SHARED = {"ceph", "fuse.ceph", "fuse.ceph-fuse", "fuse.glusterfs", "panfs", "wekafs"}


@dataclass(frozen=True)
class Disk:
    folder: Path
    """The nearest one that exists."""
    kind: str
    options: str
    free_bytes: int

    @classmethod
    def under(cls, folder: Path) -> "Disk":
        existing = next(path for path in (folder, *folder.parents) if os.path.exists(path)).resolve()
        mounts = [mount for mount in psutil.disk_partitions(all=True) if existing.is_relative_to(mount.mountpoint)]
        # Of two mounts at one place, the later covers the earlier, as NFS covers its automounter.
        mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
        free = shutil.disk_usage(existing).free
        return cls(existing, mount.fstype, mount.opts, free) if mount else cls(existing, "unknown", "", free)

    @property
    def node_local(self) -> bool:
        return self.kind in _NODE_LOCAL

    def quota_doubt(self) -> str | None:
        """A server keeps its quotas to itself, and reports the free space of the whole file system."""
        has_quotas = any("quota" in option and option != "noquota" for option in self.options.split(","))
        if not (has_quotas or self.kind in _QUOTA_COMMANDS or self.kind in _OTHER_SHARED):
            return None
        if self.kind in _OTHER_SHARED:
            how = "the site's own tools"
        else:
            how = f"`{_QUOTA_COMMANDS.get(self.kind, 'quota -s').format(folder=shlex.quote(str(self.folder)))}`"
        return f"tp cannot see your quota there, which may leave less; check it with {how}"
