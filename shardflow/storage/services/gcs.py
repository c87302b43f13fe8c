"""Google Cloud Storage. gcsfs gives the endpoint and the credentials, and writes; reads use its JSON API directly."""

import contextlib
import os
import re
from typing import Any
from urllib.parse import quote, urlencode

import orjson
from google.auth.exceptions import GoogleAuthError, TransportError

from shardflow.errors import Denied, NotFound, StorageError
from shardflow.limits import MiB
from shardflow.storage import urls
from shardflow.storage.backend import Body, File, Transient, describe
from shardflow.storage.recent import Renewal
from shardflow.storage.services.generic import Generic
from shardflow.storage.transport.answers import Answer, Refusal, open_range, read_refusal, sort_refusal
from shardflow.storage.transport.connections import Connections
from shardflow.storage.waiting import Watch

_MESSAGE = re.compile(r'"message"\s*:\s*"([^"]*)"')
_LISTED = "items(name,size,generation),nextPageToken"


class _AskGcsfs(Exception):
    """The JSON API does not serve this bucket. gcsfs may reach it in another way, as it does zonal ones."""


class Gcs(Generic):
    """gcsfs's own reads make four requests for one range."""

    access = (
        "run `gcloud auth application-default login` or set GOOGLE_APPLICATION_CREDENTIALS; "
        'for a public bucket pass storage_options={"token": "anon"} or --anonymous'
    )
    commits_at_once = True

    def __init__(self, url: str, options: dict[str, Any], stall: float) -> None:
        super().__init__(url, {**options, "skip_instance_cache": True})
        timeout = options.get("requests_timeout")
        self._connections = Connections(timeout if isinstance(timeout, (int, float)) else stall)
        self._renewal = Renewal()
        self._was_accepted = False
        has_session_options = bool(self._fs.session_kwargs.keys() - {"trust_env"})
        has_certificate = os.environ.get("GOOGLE_API_USE_CLIENT_CERTIFICATE", "").lower() == "true"
        self._direct = self._connections.proxies.are_plain and not (has_session_options or has_certificate)

    def _sort_error(self, error: Exception) -> Exception:
        refused_login = isinstance(error, GoogleAuthError) and not isinstance(error, TransportError)
        if refused_login or type(error).__name__ == "NonRetryableError" or str(error).startswith("Forbidden"):
            return Denied(f"access denied ({describe(error)}); {self.access}")
        return super()._sort_error(error)

    def _get(self, url: str, headers: dict[str, str], watch: Watch) -> Answer:
        fs = self._fs
        try:
            with self._translated():
                fs.credentials.apply(headers)
        except Denied as error:  # gcsfs reports an outage of the token service in the same way
            raise Transient(f"cannot renew the token: {error}") if self._was_accepted else error from None
        if fs.requester_pays:
            project = fs.requester_pays if isinstance(fs.requester_pays, str) else fs.project
            url += "&" + urlencode({"userProject": project})
        answer = self._connections.get(url, headers, watch)
        self._was_accepted |= answer.status < 300 and "authorization" in map(str.lower, headers)
        return answer

    def _sort(self, refusal: Refusal) -> Exception:
        message = _MESSAGE.search(refusal.text)
        detail = urls.scrub(message[1] if message else refusal.text.strip())[:300]
        if refusal.status == 401 and self._was_accepted:
            self._renewal.run(self._connect)  # a new file system reads the credentials again
            return Transient("the credentials are no longer accepted (HTTP 401); renew them")
        if refusal.status == 400 and "requester pays" in detail.lower():
            return Denied('the reader pays for this bucket; pass storage_options={"requester_pays": "PROJECT"}')
        if refusal.status in (400, 501):
            return _AskGcsfs()
        throttled = refusal.status == 403 and "ratelimitexceeded" in refusal.text.lower()
        return sort_refusal(refusal, self.access, "" if refusal.status == 404 else detail, throttled)

    def open(self, url: str, start: int, end: int | None, version: str | None, watch: Watch) -> Body:
        if not self._fs.split_path(url)[1]:
            raise NotFound("this names a bucket, not an object")

        def ask(span: str) -> Answer:
            # Without this encoding, an object that is stored gzipped would come unpacked, and whole.
            answer = self._get(self._fs.url(url), {"Range": span, "Accept-Encoding": "gzip"}, watch)
            answer.version = answer.headers.get("x-goog-generation")
            return answer

        if self._direct:
            with contextlib.suppress(_AskGcsfs):
                return open_range(ask, start, end, self._sort, watch)
        body = super().open(url, start, end, version, watch)
        self._direct = False
        return body

    def list(self, folder: str, prefix: str, deep: bool, watch: Watch) -> dict[str, File]:
        if self._direct:
            with contextlib.suppress(_AskGcsfs):
                return self._list(folder, prefix, deep, watch)
        return super().list(folder, prefix, deep, watch)

    def _list(self, folder: str, prefix: str, deep: bool, watch: Watch) -> dict[str, File]:
        bucket, _, key = (folder.partition("://")[2].rstrip("/") + "/").partition("/")
        query = {"prefix": key + prefix, "fields": _LISTED} | ({} if deep else {"delimiter": "/"})
        found = {}
        while True:
            page = self._page(f"{self._fs.base}b/{quote(bucket)}/o?{urlencode(query, quote_via=quote)}", watch)
            for item in page.get("items", []):
                if item["name"].startswith(key + prefix) and not item["name"].endswith("/"):
                    found[item["name"][len(key) :]] = File(int(item["size"]), item.get("generation"))
            if not page.get("nextPageToken"):
                return found
            query["pageToken"] = page["nextPageToken"]

    def _page(self, url: str, watch: Watch) -> dict[str, Any]:
        answer = self._get(url, {}, watch)
        if answer.status != 200:
            error = self._sort(read_refusal(answer, watch))
            if isinstance(error, NotFound):
                raise StorageError("no such bucket; check its name, or create it")
            raise error
        with contextlib.closing(answer):
            text = b"".join(iter(lambda: answer.read(MiB, watch), b""))
        try:
            return orjson.loads(text)
        except orjson.JSONDecodeError:
            raise Transient("the listing is not JSON") from None
