"""Where things are in this checkout."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
CHART = ROOT / "charts" / "finetune-operator"
PACKAGE_FOLDERS = ("client", "crds", "operator", "worker_image")
