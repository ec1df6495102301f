"""A tiny model and rows that are in the checkout, and so can be had in a jail and without importing torch."""

from tests.support.cluster.checkout import ROOT

MODEL = ROOT / "tests/releases/v1/recorded/storage/base"
ROWS = MODEL.with_name("chats.jsonl")
