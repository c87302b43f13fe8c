"""Sending a file to S3 in parts, each of which is retried by itself."""

import contextlib
import mimetypes
import threading
from typing import Any

from shardflow.storage.backend import Retry
from shardflow.storage.parts import Parts
from shardflow.storage.services.s3_client import Client, LostUpload, split
from shardflow.storage.waiting import Watch

_MOST_PARTS = 10_000
_FRESH_STARTS = 2


class Upload:
    """Owns one multipart upload, which it aborts unless it is completed."""

    def __init__(self, client: Client, path: str, url: str, watch: Watch, retry: Retry) -> None:
        self._client = client
        self._bucket, self._key = split(url)
        self._watch = watch
        self._retry = retry
        self._parts = Parts(path, _MOST_PARTS)
        kind = mimetypes.guess_type(url)[0]
        self._metadata = {"ContentType": kind} if kind else {}

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._retry(lambda: self._client.call(method, self._bucket, self._watch, Key=self._key, **arguments))

    def run(self) -> None:
        if self._parts.size < 2 * self._parts.part_bytes:
            self._call("put_object", Body=self._parts.whole(), **self._metadata)
            return
        # Some servers forget an upload at its completion, so that the retry of a lost answer finds none.
        for _ in range(_FRESH_STARTS):
            with contextlib.suppress(LostUpload):
                return self._in_parts()
        self._in_parts()

    def _in_parts(self) -> None:
        created = self._call("create_multipart_upload", **self._metadata)
        try:
            parts = self._send_parts(created)
            self._call("complete_multipart_upload", UploadId=created["UploadId"], MultipartUpload={"Parts": parts})
        except BaseException:
            unstoppable = Watch(threading.Event(), self._watch.counts)
            with contextlib.suppress(Exception):  # the first error is the one to tell
                self._client.call(
                    "abort_multipart_upload", self._bucket, unstoppable, Key=self._key, UploadId=created["UploadId"]
                )
            raise

    def _send_parts(self, created: dict[str, Any]) -> list[dict[str, Any]]:
        checksum = f"Checksum{created.get('ChecksumAlgorithm', '').upper()}"

        def send(index: int, data: bytes) -> dict[str, Any]:
            sent = self._call("upload_part", UploadId=created["UploadId"], PartNumber=index + 1, Body=data)
            return {"PartNumber": index + 1} | {name: sent[name] for name in ("ETag", checksum) if name in sent}

        return self._parts.send(send, self._client.parts_at_once, self._watch)
