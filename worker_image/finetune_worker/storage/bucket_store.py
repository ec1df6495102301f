"""The store for a run folder, or for a job's inputs, in an S3 bucket."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from botocore.exceptions import BotoCoreError, ClientError
from filelock import FileLock
from urllib3.exceptions import HTTPError

from finetune_worker.common import heartbeat
from finetune_worker.common.errors import StorageUnavailable, first_line
from finetune_worker.storage.advice import storage_advice
from finetune_worker.storage.bucket_transfer import Upload, download
from finetune_worker.storage.folder_store import FolderStore
from finetune_worker.storage.retry import RetryPolicy
from finetune_worker.storage.store import Store

T = TypeVar("T")

SCHEME = "s3://"
_ADVICE = {
    "NoSuchBucket": "Create the bucket, or check AWS_ENDPOINT_URL.",
    "AuthorizationHeaderMalformed": "Set AWS_REGION in the workers to the region of the bucket.",
    **dict.fromkeys(
        ("403", "AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "NoCredentialsError"),
        "Check the workers' AWS_* variables, and that they may list, read, write and delete there.",
    ),
}


class BucketStore(Store):
    appends_cheaply = False

    def __init__(self, uri: str, cache: Path, retry_policy: RetryPolicy | None = None, timeout: float = 30) -> None:
        """`cache` is the folder for local copies. The AWS SDK finds the credentials and the endpoint as usual."""
        # These take 0.2 s to import, which a command that uses no bucket should not pay.
        import boto3
        from botocore.config import Config

        super().__init__(retry_policy)
        self._bucket, _, self._prefix = uri.removeprefix(SCHEME).rstrip("/").partition("/")
        self._cache = cache
        config = Config(
            connect_timeout=min(5, timeout),
            read_timeout=timeout,
            # The SDK does not retry. That is left to `retry_policy`, which reports its waits and checks the fence.
            retries={"mode": "standard", "total_max_attempts": 1},
            # Many servers besides Amazon's refuse the SDK's newer checksums, and checkpoints have their own.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        with self._translating_errors(""):
            # Amazon's other SDKs and its command line read AWS_REGION, but this one only AWS_DEFAULT_REGION.
            self._client = boto3.Session(region_name=os.environ.get("AWS_REGION") or None).client("s3", config=config)

    def uri(self, name: str = "") -> str:
        return f"{SCHEME}{self._bucket}/{self._key(name)}".rstrip("/")

    def local_path(self, name: str) -> Path:
        return self._download(self._version_of(name)) / Path(name).name

    def drop_local_copy(self, name: str) -> None:
        with suppress(FileNotFoundError):
            FolderStore(self._copy_folder(self._version_of(name)), self.retry_policy).remove(Path(name).name)

    def local_folder(self, folder: str, choose: Callable[[list[str]], list[str]]) -> Path:
        """Downloads the files that `choose` picks from the folder's names, and returns the local folder."""
        entries = {Path(entry["Key"]).name: entry for entry in self._list(folder, "Contents", Delimiter="/")}
        chosen = choose(list(entries))
        return self._download({f"{folder}/{name}": (entries[name]["ETag"], entries[name]["Size"]) for name in chosen})

    def files_below(self, folder: str) -> list[str]:
        """Lists the files at any depth below a folder, with paths relative to it."""
        keys = (entry["Key"].removeprefix(self._folder_key(folder)) for entry in self._list(folder, "Contents"))
        return [key for key in keys if not key.endswith("/")]

    def size(self, name: str) -> int:
        return self._head(name)["ContentLength"]

    def names_in(self, folder: str) -> list[str]:
        entries = self._list(folder, "Contents", "CommonPrefixes", Delimiter="/")
        return sorted({Path(entry.get("Key") or entry["Prefix"]).name for entry in entries})

    def read(self, name: str) -> bytes:
        return self._get(name)

    def read_range(self, name: str, start: int, length: int) -> bytearray:
        with suppress(EOFError):
            return bytearray(self._get(name, Range=f"bytes={start}-{start + max(1, length) - 1}")[:length])
        return bytearray()

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        with Upload(partial(self._request, name)) as upload:
            yield cast(BinaryIO, upload)
            try:
                upload.commit()
            except FileNotFoundError:
                # An earlier try may have got through, and only its answer been lost.
                if not self.exists(name) or self.size(name) != upload.size:
                    raise self._unavailable(name, "NoSuchUpload", "its upload was aborted") from None

    def create(self, name: str, data: bytes) -> None:
        try:
            self._request(name, "put_object", Body=data, IfNoneMatch="*")
        except FileExistsError:
            # An earlier try may have got through, and only its answer been lost.
            if self.read(name) != data:
                raise

    def extend(self, name: str, content: bytes | bytearray, held: int) -> None:
        self.write(name, bytes(content))

    def remove(self, name: str) -> None:
        files = [entry["Key"].removeprefix(self._folder_key("")) for entry in self._list(name, "Contents")]
        # The folders are deleted too, because a server that has real folders would keep the empty ones.
        folders = {str(folder) for file in files for folder in Path(file).parents if folder.is_relative_to(name)}
        for file in (*files, *sorted({*folders, name}, reverse=True)):
            with suppress(FileNotFoundError):
                self._request(file, "delete_object")
        self.remove_drafts(name)

    def remove_drafts(self, folder: str) -> None:
        """Aborts unfinished multipart uploads, whose parts are billed though no listing of files shows them."""
        # This is tried only once and never waited for, because some policies and servers do not allow it.
        with suppress(StorageUnavailable, FileNotFoundError), self._translating_errors(folder):
            prefix = self._folder_key(folder)
            uploads = partial(self._client.list_multipart_uploads, Bucket=self._bucket)
            # MinIO lists the uploads of one key or of the whole bucket, and never those of a folder.
            for upload in uploads(Prefix=prefix).get("Uploads") or uploads().get("Uploads", ()):
                if (key := upload["Key"]).startswith(prefix):
                    self._client.abort_multipart_upload(Bucket=self._bucket, Key=key, UploadId=upload["UploadId"])

    def _version_of(self, name: str) -> dict[str, tuple[str, int]]:
        head = self._head(name)
        return {name: (head["ETag"], head["ContentLength"])}

    def _copy_folder(self, files: dict[str, tuple[str, int]]) -> Path:
        return self._cache / hashlib.sha256(repr((self.uri(), sorted(files.items()))).encode()).hexdigest()[:16]

    def _download(self, files: dict[str, tuple[str, int]]) -> Path:
        """Downloads files, given each one's ETag and size, into a folder that the ranks of a node share."""
        folder = self._copy_folder(files)
        copy = FolderStore(folder, self.retry_policy)
        with heartbeat.during(None), self._locked(folder.with_suffix(".lock")):
            # A cache on a claim outlives the pod that was killed in a download.
            copy.remove_drafts("")
            for name, (version, size) in files.items():
                if not copy.exists(Path(name).name):
                    with heartbeat.during(f"downloading {self.uri(name)}"), copy.writing(Path(name).name) as file:
                        download(partial(self._get, name, IfMatch=version), size, file)
        return folder

    def _locked(self, path: Path) -> AbstractContextManager[object]:
        try:
            return FileLock(path).acquire()
        except OSError as error:
            problem = f"The download cache {self._cache} cannot be used: {error.strerror}."
            raise StorageUnavailable(f"{problem} {storage_advice(error, path)}") from None

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}".lstrip("/") if name else self._prefix

    def _folder_key(self, folder: str) -> str:
        return f"{self._key(folder)}/".lstrip("/")

    def _list(self, folder: str, *kinds: str, **arguments: str) -> list[dict[str, Any]]:
        def entries() -> list[dict[str, Any]]:
            prefix = self._folder_key(folder)
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=prefix, **arguments
            )
            # Consoles mark a folder with an empty object of its name.
            return [
                entry for page in pages for kind in kinds for entry in page.get(kind, ()) if entry.get("Key") != prefix
            ]

        return self._retry(folder, entries)

    def _head(self, name: str) -> dict[str, Any]:
        head = partial(self._client.head_object, Bucket=self._bucket, Key=self._key(name))

        def head_or_the_reason() -> dict[str, Any]:
            try:
                return head()
            except ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] not in (400, 404):
                    raise
            # Only the answer to GET has a body. It tells the bucket's 404 from a gateway's, and deletions depend on
            # that difference. After a 400 it names the bucket's region, which the SDK uses from then on.
            self.read_range(name, 0, 1)
            return head()

        return self._retry(name, head_or_the_reason)

    def _get(self, name: str, **arguments: str) -> bytes:
        address = {"Bucket": self._bucket, "Key": self._key(name)}
        return self._retry(name, lambda: self._client.get_object(**address, **arguments)["Body"].read())

    def _request(self, name: str, operation: str, **arguments: Any) -> Any:
        address = {"Bucket": self._bucket, "Key": self._key(name)}
        return self._retry(name, lambda: getattr(self._client, operation)(**address, **arguments))

    def _retry(self, name: str, operation: Callable[[], T]) -> T:
        def once() -> T:
            with self._translating_errors(name):
                return operation()

        return self.retry_policy.retry(once)

    @contextmanager
    def _translating_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except ClientError as error:
            code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
            # The answer to HEAD has no body, and so no code. Any other bare 404 is a gateway's, not the bucket's.
            gone = ((404, "HeadObject"), ("NoSuchUpload", "CompleteMultipartUpload"))
            if code == "NoSuchKey" or (status, error.operation_name) in gone or (code, error.operation_name) in gone:
                raise FileNotFoundError(self.uri(name)) from None
            if (status, error.operation_name) == (412, "PutObject"):
                raise FileExistsError(self.uri(name)) from None
            if status == 416:
                raise EOFError from None
            raise self._unavailable(name, code, f"HTTP {status} {error.response['Error'].get('Message', '')}") from None
        # The SDK raises ValueError for an endpoint that is not a URL.
        except (BotoCoreError, HTTPError, ValueError) as error:
            raise self._unavailable(name, type(error).__name__, first_line(error)) from None

    def _unavailable(self, name: str, code: str, problem: str) -> StorageUnavailable:
        advice = _ADVICE.get(code, "The job goes on when the storage works again.")
        return StorageUnavailable(f"{self.uri(name)} cannot be used: {problem.strip().rstrip('.')}. {advice}")
