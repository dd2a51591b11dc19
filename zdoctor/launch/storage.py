"""Tell how long a file that one node writes may stay hidden from another."""

from pathlib import Path

import psutil

# NFS may serve a cached listing of a folder for up to a minute.
_REMOTE_CACHE_S = 65.0
_LOCAL_FILE_SYSTEMS = ("ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay", "apfs")


def cache_seconds(folder: Path) -> float:
    """Return 0 only if `folder` is known to be on a local file system."""
    mounts = [
        m for m in psutil.disk_partitions(True) if folder.resolve().is_relative_to(m.mountpoint)
    ]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return 0.0 if nearest and nearest.fstype in _LOCAL_FILE_SYSTEMS else _REMOTE_CACHE_S
