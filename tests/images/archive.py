"""Reads an image in the format of `docker save`."""

import json
import tarfile
from pathlib import Path, PurePosixPath


def paths_in(image: Path) -> set[PurePosixPath]:
    """Of every layer, so also what a later one hides."""
    paths = set()
    with tarfile.open(image) as archive:
        for name in json.load(archive.extractfile("manifest.json"))[0]["Layers"]:
            with tarfile.open(fileobj=archive.extractfile(name)) as layer:
                paths |= {PurePosixPath("/", entry.name) for entry in layer if not entry.isdir()}
    return paths


def distributions(paths: set[PurePosixPath]) -> dict[str, str]:
    """The installed Python packages' versions, by name."""
    folders = {path.parent for path in paths if path.parent.suffix == ".dist-info"}
    return dict(folder.stem.split("-") for folder in folders if folder.parent.name == "site-packages")
