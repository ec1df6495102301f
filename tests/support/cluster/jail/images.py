"""Stand-in images of a few kilobytes, whose programs are links into the folder that every container borrows."""

import hashlib
import io
import json
import platform
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tests.support.cluster.jail import layout
from tests.support.cluster.pods import POD_USER

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def write_images() -> None:
    layout.IMAGES.mkdir()
    # A pod's sandbox gets no borrowed folder, so its one program is static.
    busybox = next(layout.RUNTIME_TOOLS.glob("**/bin/busybox")).read_bytes()
    _write_image(layout.PAUSE_IMAGE, {"sleep": busybox}, {"Entrypoint": ["/sleep", "inf"]})
    if not layout.BUILT_IMAGES.exists():
        _write_python_image(layout.OPERATOR_IMAGE, "finetune_operator")
        _write_python_image(layout.WORKER_IMAGE, "finetune_worker.agent")


def _write_python_image(name: str, module: str) -> None:
    """The same user and entry point as in the Dockerfiles."""
    files: dict[str, bytes | Path] = {folder: layout.SYSTEM / folder for folder in layout.SYSTEM_FOLDERS}
    files["etc/passwd"] = f"finetune:x:{POD_USER}:{POD_USER}::/tmp:/bin/sh\n".encode()
    files["etc/group"] = f"finetune:x:{POD_USER}:\n".encode()
    environment = [
        f"PATH={layout.PYTHON.parent}:/usr/bin:/bin",
        f"LD_LIBRARY_PATH={layout.PYTHON_PREFIX}/lib",  # The interpreter remembers only its first home.
        "PYTHONUNBUFFERED=1",
        "LANG=C.UTF-8",
    ]
    config = {"User": f"{POD_USER}:{POD_USER}", "Env": environment, "Entrypoint": ["python", "-m", module]}
    _write_image(name, files, config)


def _write_image(name: str, files: Mapping[str, bytes | Path], config: dict[str, Any]) -> None:
    """Write one layer in the format of `docker save`."""
    layer = _tar(files)
    description = {
        "os": "linux",
        "architecture": _ARCHITECTURES[platform.machine()],
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    archive = {
        "layer.tar": layer,
        "config.json": json.dumps(description).encode(),
        "manifest.json": json.dumps(manifest).encode(),
    }
    (layout.IMAGES / f"{Path(name).name}.tar").write_bytes(_tar(archive))


def _tar(files: Mapping[str, bytes | Path]) -> bytes:
    """Bytes become a file, and a path a link to it."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.mode = 0o755
            if isinstance(content, Path):
                entry.type, entry.linkname = tarfile.SYMTYPE, str(content)
                tar.addfile(entry)
            else:
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
