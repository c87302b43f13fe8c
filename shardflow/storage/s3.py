"""S3, through s3fs's client. s3fs's own reads check neither the version nor the length of what they get."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

import s3fs
from botocore import exceptions as boto

from shardflow.errors import Denied, NotFound, StorageError
from shardflow.storage.backend import (
    AsyncBody,
    Backend,
    Body,
    Changed,
    Empty,
    File,
    Transient,
    describe,
    place,
    range_header,
    run,
)

T = TypeVar("T")

_ACCESS = (
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE; "
    'for a public bucket pass storage_options={"anon": True} or --anonymous'
)
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"}
_PASSING = {"RequestTimeout", "SlowDown", "Throttling", "ThrottlingException", "IncompleteBody", "BadDigest"}
_NETWORK = (boto.ConnectionError, boto.HTTPClientError, boto.CredentialRetrievalError, boto.IncompleteReadError)


class _PastEnd(Exception):
    pass


class S3(Backend):
    def __init__(self, options: dict[str, Any], stall: float) -> None:
        config = {
            "max_pool_connections": 128,
            "connect_timeout": stall,
            "read_timeout": stall,
            "retries": {"total_max_attempts": 1},
            **options.get("config_kwargs", {}),
        }
        self._options = {**options, "config_kwargs": config, "skip_instance_cache": True, "use_listings_cache": False}
        self._connect()

    def _connect(self) -> None:
        fs = s3fs.S3FileSystem(**self._options)
        fs.retries = 1
        self._fs = fs

    def _run(self, work: Coroutine[Any, Any, T], stop: threading.Event) -> T:
        try:
            return run(self._fs.loop, work, stop)
        except Exception as error:
            raise self._classify(error.__cause__ if isinstance(error.__cause__, boto.ClientError) else error) from None

    def _classify(self, error: Exception) -> Exception:
        if isinstance(error, boto.ClientError):
            code = error.response.get("Error", {}).get("Code", "")
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            cause = f"{code} (HTTP {status})"
            if code in _EXPIRED:
                self._connect()  # a new session reads the credentials again
                return Transient(f"{cause}; renew the credentials")
            if status >= 500 or status in (200, 408, 429) or code in _PASSING:
                return Transient(cause)
            if code == "NoSuchBucket":
                return StorageError("no such bucket; check its name and the endpoint, or create it")
            return {
                401: Denied(f"{cause}; {_ACCESS}"),
                403: Denied(f"access denied, {cause}; check the bucket's policy and the credentials: {_ACCESS}"),
                404: NotFound("no such object; check the URL"),
                412: Changed(),
                416: _PastEnd(),
            }.get(status, StorageError(str(error)))
        if isinstance(error, (boto.NoCredentialsError, boto.PartialCredentialsError)):
            return StorageError(f"no credentials; {_ACCESS}")
        if isinstance(error, boto.SSLError) and "CERTIFICATE" in str(error):
            return StorageError(f"{error}; AWS_CA_BUNDLE names the certificates to trust")
        if isinstance(error, _NETWORK) or not isinstance(error, (boto.BotoCoreError, ValueError, TypeError)):
            return Transient(describe(error))
        return StorageError(" ".join(str(error).split()))

    async def _call(self, method: str, bucket: str, **arguments: Any) -> Any:
        fs = self._fs
        await fs.set_session()
        return await getattr(await fs.get_s3(bucket), method)(Bucket=bucket, **fs.req_kw, **arguments)

    def _request(self, method: str, url: str, stop: threading.Event, **arguments: Any) -> Any:
        bucket, key = _split(url)
        if not key:
            raise NotFound("this names a bucket, not an object")
        keys = {k: v for k, v in self._fs.s3_additional_kwargs.items() if k.startswith("SSECustomer")}
        return self._run(
            self._call(method, bucket, Key=key, **arguments, **(keys if "delete" not in method else {})), stop
        )

    def open(self, url: str, start: int, end: int | None, version: str | None, stop: threading.Event) -> Body:
        try:
            pinned = {"IfMatch": version} if version else {}
            response = self._request("get_object", url, stop, Range=range_header(start, end), **pinned)
        except _PastEnd:
            response = self._request("head_object", url, stop)
            return Empty(response["ContentLength"], response.get("ETag"))
        stream = response["Body"]  # older aiobotocore gives a proxy of the response
        body = AsyncBody(self._fs.loop, getattr(stream, "raw_stream", stream))
        place(body, response.get("ContentRange"), response.get("ContentLength"))
        body.version = response.get("ETag")
        return body

    def list(self, folder: str, prefix: str, deep: bool, stop: threading.Event) -> dict[str, File]:
        bucket, key = _split(folder.rstrip("/") + "/")
        arguments = {"Prefix": key + prefix} | ({} if deep else {"Delimiter": "/"})
        found: dict[str, File] = {}
        while True:
            page = self._run(self._call("list_objects_v2", bucket, **arguments), stop)
            found |= {o["Key"][len(key) :]: _file(o) for o in page.get("Contents", []) if not o["Key"].endswith("/")}
            if not page.get("IsTruncated"):
                return found
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def put(self, path: str, url: str, stop: threading.Event) -> None:
        bucket, key = _split(url)

        async def upload() -> None:
            # Shielded, because s3fs aborts a multipart upload on an error but not on cancellation.
            await asyncio.shield(self._fs._put_file(path, f"{bucket}/{key}", chunksize=16 << 20))

        self._run(upload(), stop)

    def delete(self, url: str, stop: threading.Event) -> None:
        with contextlib.suppress(NotFound):
            self._request("delete_object", url, stop)


def _file(listed: dict[str, Any]) -> File:
    tag = listed.get("ETag", "").strip('"')  # headers quote it, but not every server's listing does
    return File(listed["Size"], f'"{tag}"' if tag else None)


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key
