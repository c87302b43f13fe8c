"""S3. Reads are signed by s3fs's client and sent on plain connections; all else goes through that client."""

import contextlib
import re
from typing import Any

from shardflow.errors import NotFound
from shardflow.storage.backend import Body, EmptyBody, File, Remote, Retry, Transient
from shardflow.storage.services.s3_client import Client, PastEnd, split
from shardflow.storage.services.s3_upload import Upload
from shardflow.storage.transport.answers import Answer, Refusal, open_range
from shardflow.storage.transport.asynchronous import AsyncAnswer
from shardflow.storage.transport.connections import Connections
from shardflow.storage.waiting import Watch

_CODE = re.compile(r"<Code>([\w.]{1,80})</Code>")
_DIRECTORY_BUCKET = ("--x-s3", "--xa-s3")  # S3 Express, whose listings take only whole folders as prefixes


class _AskBotocore(Exception):
    """botocore may know what to do about this answer, such as to go to the bucket's own region."""


class S3(Remote):
    """s3fs's own reads check neither the version nor the length of what they get, and take three times the CPU."""

    def __init__(self, options: dict[str, Any], stall: float) -> None:
        super().__init__()
        self._client = Client(options, stall)

    def open(self, url: str, start: int, end: int | None, version: str | None, watch: Watch) -> Body:
        _require_key(url)
        if connections := self._client.connections:
            try:
                return self._open_directly(connections, url, start, end, version, watch)
            except _AskBotocore:
                self._client.signatures.forget(url)
                watch.counts["requests"] += 1
        return self._open_through_botocore(url, start, end, version, watch)

    def _open_directly(
        self, connections: Connections, url: str, start: int, end: int | None, version: str | None, watch: Watch
    ) -> Body:
        recent = self._client.signatures.get(url)
        signed = recent or self._client.sign(url, watch)
        pinned = {"If-Match": version} if version else {}

        def ask(span: str) -> Answer:
            answer = connections.get(signed.url, {**signed.headers, "Range": span, **pinned}, watch)
            answer.version = answer.headers.get("etag")
            return answer

        def sort(refusal: Refusal) -> Exception:
            code = _CODE.search(refusal.text)
            error = self._client.sort(refusal, code[1] if code else "")
            misdirected = 300 <= refusal.status <= 400 and not isinstance(error, Transient)
            return _AskBotocore() if misdirected or (refusal.status == 403 and recent) else error

        return open_range(ask, start, end, sort, watch)

    def _open_through_botocore(self, url: str, start: int, end: int | None, version: str | None, watch: Watch) -> Body:
        client = self._client
        bucket, key = split(url)
        pinned = {"IfMatch": version} if version else {}

        def ask(span: str) -> Answer:
            response = client.call("get_object", bucket, watch, Key=key, Range=span, **pinned)
            stream = response["Body"]  # older aiobotocore gives a proxy of the response
            answer = AsyncAnswer(getattr(stream, "raw_stream", stream), client.loop, client.stall)
            answer.version = response.get("ETag")
            return answer

        try:
            return open_range(ask, start, end, lambda refusal: client.sort(refusal, ""), watch)
        except PastEnd:
            response = client.call("head_object", bucket, watch, Key=key)
            return EmptyBody(response["ContentLength"], response.get("ETag"))

    def list(self, folder: str, prefix: str, deep: bool, watch: Watch) -> dict[str, File]:
        bucket, key = split(folder.rstrip("/") + "/")
        wanted = key + prefix
        asked = wanted[: wanted.rfind("/") + 1] if bucket.endswith(_DIRECTORY_BUCKET) else wanted
        arguments = {"Prefix": asked} | ({} if deep else {"Delimiter": "/"})
        found: dict[str, File] = {}
        while True:
            page = self._client.call("list_objects_v2", bucket, watch, **arguments)
            for listed in page.get("Contents", []):
                if listed["Key"].startswith(wanted) and not listed["Key"].endswith("/"):
                    found[listed["Key"][len(key) :]] = _file(listed)
            if not page.get("IsTruncated"):
                return found
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def put(self, path: str, url: str, watch: Watch, retry: Retry) -> None:
        Upload(self._client, path, url, watch, retry).run()

    def delete(self, url: str, watch: Watch) -> None:
        with contextlib.suppress(NotFound):
            _require_key(url)
            bucket, key = split(url)
            self._client.call("delete_object", bucket, watch, Key=key)


def _require_key(url: str) -> None:
    if not split(url)[1]:
        raise NotFound("this names a bucket, not an object")


def _file(listed: dict[str, Any]) -> File:
    tag = listed.get("ETag", "").strip('"')  # headers quote it, but not every server's listing does
    return File(listed["Size"], f'"{tag}"' if tag else None)
