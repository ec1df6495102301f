"""result.json, which says that a run has finished and which of its outputs are complete."""

import logging

from finetune_api.base import Document
from finetune_api.status import DataCounts, Evaluated, Output, Progress
from finetune_worker.run.checksums import checksum_of_file, verified, with_checksum
from finetune_worker.run.exported_files import is_whole
from finetune_worker.storage.store import Store

log = logging.getLogger(__name__)

RESULT_FILE = "result.json"
MODEL_FOLDER = "model"
MERGED_FOLDER = "merged"


class Result(Document):
    run_id: str
    strategy: str
    # The first release's results do not have the device.
    device: str | None = None
    data: DataCounts
    progress: Progress
    # The first release's results do not have the sum of the steps' tokens.
    tokens: int | None = None
    evaluation: Evaluated | None = None
    # The checkpoint's path is relative to the run folder.
    checkpoint: str
    # merged/ may be added to a finished run, so its existence alone does not show that it is complete.
    merged: bool = False
    # The output.dtype that model/ was written with.
    dtype: str = "auto"
    # The checksum of each file of weights in model/ and merged/, by its path. The first release wrote none.
    weights: dict[str, str] = {}

    @classmethod
    def read(cls, store: Store) -> "Result":
        result = cls.model_validate(verified(store.read(RESULT_FILE), required=False))
        result.merged = result.merged and is_whole(store, MERGED_FOLDER)
        return result

    @classmethod
    def read_if_finished(cls, store: Store) -> "Result | None":
        """Returns None unless this file and model/ are both whole. The last checkpoint can make either again."""
        try:
            result = cls.read(store)
        except FileNotFoundError:
            return None
        except ValueError:
            log.warning("%s is damaged, so the model is exported again.", store.uri(RESULT_FILE))
            return None
        if not is_whole(store, MODEL_FOLDER) or result.damaged_file(store, MODEL_FOLDER):
            log.warning("Files in %s are missing or damaged, so the model is exported again.", store.uri(MODEL_FOLDER))
            return None
        result.merged = result.merged and not result.damaged_file(store, MERGED_FOLDER)
        return result

    def damaged_file(self, store: Store, folder: str) -> str | None:
        """Reads all the weights in model/ or merged/, and returns the path of a file that is not as it was written."""
        for name, expected in self.weights.items():
            if name.startswith(f"{folder}/") and not (store.exists(name) and checksum_of_file(store, name) == expected):
                return name
        return None

    def write(self, store: Store) -> None:
        store.write(RESULT_FILE, with_checksum(self.to_dict()))

    def output(self, store: Store) -> Output:
        return Output(model=store.uri(MODEL_FOLDER), merged=store.uri(MERGED_FOLDER) if self.merged else None)
