"""Installs conda-forge packages without conda. Arguments: the prefix, then the package specs."""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

import rattler


async def install(prefix: Path, specs: list[str]) -> None:
    with tempfile.TemporaryDirectory(dir=prefix) as downloads:
        records = await rattler.solve(
            ["conda-forge"],
            specs,
            gateway=rattler.Gateway(cache_dir=Path(downloads, "index")),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=Path(downloads, "packages"), show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(Path(sys.argv[1]), sys.argv[2:]))
    os._exit(0)  # rattler's threads can crash an interpreter that shuts down, hence a process of its own.
