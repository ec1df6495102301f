"""Says what cures an error of a filesystem."""

import errno
import os
import stat
from pathlib import Path


def storage_advice(error: OSError, path: Path) -> str:
    match error.errno:
        case errno.ENOSPC | errno.EDQUOT:
            return "The job goes on when the storage has room for one more checkpoint than checkpoint.keep."
        case errno.EACCES | errno.EPERM:
            return permission_advice(path)
        case errno.EROFS:
            return "The job goes on when the storage is mounted for writing."
        case _:
            return "The job goes on when the storage works again."


def permission_advice(path: Path) -> str:
    uid, gid = os.getuid(), os.getgid()
    # Path.exists would raise below a folder that may not be entered.
    nearest = next(each for each in (path, *path.absolute().parents) if os.access(each, os.F_OK))
    if nearest == path and _mode_allows(path.stat()) and not _mode_allows(path.parent.stat()):
        # To replace or remove something takes the right to write to the folder above it.
        nearest = path.parent
    found = nearest.stat()
    if _mode_allows(found):
        cure = (
            "That would do, so something else refuses, such as an ACL or an NFS export with root_squash or all_squash. "
            "Such an export takes the workers for its anonuid, by default 65534. On the server, give the folder to "
            "that uid or take the option out."
        )
    elif found.st_uid == uid:
        cure = "Run `chmod -R u+rwX` on it."
    else:
        cure = (
            f"Kubernetes's fsGroup does not apply to most ReadWriteMany volumes. Run `chown -R {uid}:{gid}` on that "
            "folder (for NFS, on the server), or set securityContext.runAsUser in workers.podTemplate to a uid that "
            "may write there."
        )
    return (
        f"The workers run as uid {uid} and gid {gid}, and {nearest} belongs to {found.st_uid}:{found.st_gid} with the "
        f"mode {stat.S_IMODE(found.st_mode):o}. {cure} The job then goes on."
    )


def _mode_allows(found: os.stat_result) -> bool:
    """Tells whether the mode alone lets this process read and write. On NFS, os.access gives the server's answer."""
    if os.getuid() == 0:
        return True
    shift = 6 if found.st_uid == os.getuid() else 3 if found.st_gid in (os.getgid(), *os.getgroups()) else 0
    needed = 0o7 if stat.S_ISDIR(found.st_mode) else 0o6
    return (found.st_mode >> shift) & needed == needed
