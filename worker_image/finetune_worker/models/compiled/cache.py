"""Packs what this process has compiled into one archive, and unpacks such an archive into this machine's cache.

torch finds an entry by a hash of the graph, its settings and torch itself, so one that does not suit is never used.
"""

import io
import re
import sys
import zipfile
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import torch
import xxhash

from finetune_worker.compat.compiler import cache_folder

_ARTIFACTS = "artifacts"
# torch's artifacts have a GPU's kernels in binary form, but a CPU's only as source.
_LIBRARY = re.compile(r"\w+/[\w.]+\.so")


def machine_key(device: torch.device) -> str:
    """Names all that ranks must have in common to use the same archive. A graph names its GPU's index."""
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)} {device.index}"
    else:
        # Kernels are built for the very processor that the compiler runs on.
        features = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        hardware = f"{features and features[0]} {torch.get_num_threads()}"
    return xxhash.xxh3_64_hexdigest(f"{torch.__version__} {sys.version_info[:2]} {hardware}".encode())


def pack() -> tuple[bytes, set[str]]:
    """Returns the archive, and the names of its entries."""
    artifacts, contents = torch.compiler.save_cache_artifacts() or (b"", None)
    folder, libraries, packed = cache_folder(), _loaded_libraries(), io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_ARTIFACTS, artifacts)
        for name in sorted(libraries):
            archive.write(folder / name, name)
    return packed.getvalue(), _keys(contents) | libraries


def unpack(packed: bytes) -> set[str]:
    """Returns the names of the entries. A damaged archive raises an error before any of it is used."""
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        artifacts = archive.read(_ARTIFACTS)
        libraries = {name: archive.read(name) for name in archive.namelist() if _LIBRARY.fullmatch(name)}
    for name, content in libraries.items():
        if not (path := cache_folder() / name).exists():
            path.parent.mkdir(exist_ok=True)
            # Another rank on this node may load the file at any time.
            with NamedTemporaryFile(dir=path.parent, delete=False) as draft:
                draft.write(content)
            Path(draft.name).replace(path)
    return _keys(torch.compiler.load_cache_artifacts(artifacts) if artifacts else None) | set(libraries)


def _keys(contents: Any) -> set[str]:
    return {key for keys in contents.artifacts.values() for key in keys} if contents else set()


def _loaded_libraries() -> set[str]:
    """The machine's cache may hold those of many other jobs."""
    pattern = rf" {re.escape(str(cache_folder().resolve()))}/({_LIBRARY.pattern})$"
    return set(re.findall(pattern, Path("/proc/self/maps").read_text(), re.MULTILINE))
