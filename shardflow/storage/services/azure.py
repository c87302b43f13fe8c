"""Azure Blob Storage. adlfs gives the account and the credentials; reads use the REST API directly."""

import contextlib
import datetime
import functools
import inspect
import os
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from azure.core.exceptions import ClientAuthenticationError, ResourceExistsError, ResourceNotFoundError
from azure.storage.blob import BlobBlock, generate_blob_sas

from shardflow.errors import Denied, NotFound
from shardflow.storage import urls
from shardflow.storage.backend import Body, File, Retry, Transient, describe
from shardflow.storage.parts import Parts
from shardflow.storage.recent import Addresses
from shardflow.storage.services.generic import Generic, refusal_behind
from shardflow.storage.transport.answers import Answer, Refusal, open_range, sort_refusal
from shardflow.storage.transport.connections import Connections
from shardflow.storage.waiting import Watch

T = TypeVar("T")

_SCOPE = "https://storage.azure.com/.default"
_TOKEN_MARGIN = 120  # seconds before its expiry, at which a token is renewed
_SIGNED_FROM = datetime.timedelta(minutes=-15)  # clocks differ
_SIGNED_UNTIL = datetime.timedelta(minutes=30)
_SIGNATURE_SECONDS = 60.0
_MOST_BLOCKS = 50_000
_BLOCKS_AT_ONCE = 8


class _AskAdlfs(Exception):
    """The account wants a token for another tenant or audience, which Azure's own client can negotiate."""


class Azure(Generic):
    """adlfs's own reads make two requests for one range, and its listings hide a denial."""

    access = (
        "run `az login`, or set AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN; "
        'for a public container pass storage_options={"anon": True} or --anonymous'
    )

    def __init__(self, url: str, options: dict[str, Any], stall: float) -> None:
        super().__init__(url, options)  # from fsspec's cache, since adlfs never lets go of a file system
        self._stall = options.get("read_timeout") or stall
        self._connections = Connections(self._stall, connect_timeout=options.get("connection_timeout"))
        self._addresses: Addresses[str] = Addresses(_SIGNATURE_SECONDS)  # a blob's client is slow to make
        self._token: Any = None
        self._was_accepted = False
        self._direct = self._connections.proxies.are_plain and not self._fs.version_aware

    def _split(self, url: str) -> tuple[str, str]:
        """The container and the blob. adlfs would drop all from a "#" on."""
        root = urls.root(url)
        container, blob, _ = self._fs.split_path(root + quote(url[len(root) :]))
        return container, unquote(blob)

    def _run(self, work: Coroutine[Any, Any, T], watch: Watch) -> T:
        with self._translated():
            return watch.on_loop(self._fs.loop, work)

    def _sort_error(self, error: Exception) -> Exception:
        if refusal := refusal_behind(error):
            return self._sort_refusal(refusal)
        if isinstance(error, ClientAuthenticationError):
            cause = describe(error).partition("\n")[0]
            if self._was_accepted:  # then it is likelier that the identity service is down
                return Transient(f"cannot renew the token ({cause})")
            return Denied(f"no credentials ({cause}); {self.access}")
        return super()._sort_error(error)

    def _sort_refusal(self, refusal: Refusal) -> Exception:
        code = (refusal.headers.get("x-ms-error-code") or "")[:80]
        if code == "PublicAccessNotPermitted":
            return Denied(f"access denied, {code} (HTTP {refusal.status}); {self.access}")
        return sort_refusal(refusal, self.access, code, throttled=code == "ServerBusy")

    def _sign(self, container: str, blob: str) -> str:
        """The blob's address, with a signature unless the credential is a token."""
        if not blob:
            raise NotFound("this names a container, not a blob")
        service = self._fs.service_client
        address = service.get_blob_client(container, blob).url
        credential = service.credential
        key = getattr(credential, "account_key", None) or getattr(getattr(credential, "named_key", None), "key", None)
        if key:
            now = datetime.datetime.now(datetime.timezone.utc)
            window: dict[str, Any] = {"start": now + _SIGNED_FROM, "expiry": now + _SIGNED_UNTIL}
            query = generate_blob_sas(service.account_name, container, blob, account_key=key, permission="r", **window)
        else:
            query = getattr(credential, "signature", "").lstrip("?")
        return f"{address}{'&' if '?' in address else '?'}{query}" if query else address

    async def _fetch_token(self, credential: Any) -> Any:
        token = credential.get_token(_SCOPE)
        return await token if inspect.isawaitable(token) else token

    def _authorization(self, watch: Watch) -> dict[str, str]:
        credential = self._fs.service_client.credential
        if not hasattr(credential, "get_token"):
            return {}
        token = self._token
        if not token or token.expires_on - time.time() < _TOKEN_MARGIN:
            token = self._run(self._fetch_token(credential), watch)
            self._token = token
        return {"Authorization": f"Bearer {token.token}"}

    def open(self, url: str, start: int, end: int | None, version: str | None, watch: Watch) -> Body:
        if self._direct:
            with contextlib.suppress(_AskAdlfs):
                return self._open_directly(url, start, end, watch)
        body = super().open(url, start, end, version, watch)
        self._direct = False
        return body

    def _open_directly(self, url: str, start: int, end: int | None, watch: Watch) -> Body:
        with self._translated():
            address = self._addresses.get(url) or self._addresses.put(url, self._sign(*self._split(url)))
        authorization = self._authorization(watch)
        headers = {"x-ms-version": self._fs.service_client.api_version, **authorization}

        def ask(span: str) -> Answer:
            answer = self._connections.get(address, {**headers, "Range": span}, watch)
            answer.version = answer.headers.get("etag")
            self._was_accepted |= answer.status < 300
            return answer

        def sort(refusal: Refusal) -> Exception:
            self._addresses.forget(url)
            if refusal.status != 401 or not authorization:
                return self._sort_refusal(refusal)
            self._token = None
            return Transient("the token is no longer accepted (HTTP 401)") if self._was_accepted else _AskAdlfs()

        body = open_range(ask, start, end, sort, watch)
        if isinstance(body, Answer) and body.headers.get("x-ms-meta-hdi_isfolder") == "true":
            body.close()
            raise NotFound("this names a folder, not a blob")
        return body

    def _one_attempt(self) -> dict[str, Any]:
        return {"retry_total": 0, "connection_timeout": self._stall, "read_timeout": self._stall}

    async def _list(self, folder: str, prefix: str, deep: bool) -> dict[str, File]:
        container, key = self._split(folder)
        key = key.strip("/") + "/" if key.strip("/") else ""
        client = self._fs.service_client.get_container_client(container)
        listing = client.list_blobs if deep else client.walk_blobs
        found = {}
        async for blob in listing(name_starts_with=key + prefix, include=["metadata"], **self._one_attempt()):
            if not blob.name.endswith("/") and (blob.metadata or {}).get("hdi_isfolder") != "true":
                found[blob.name[len(key) :]] = File(blob.size, '"{}"'.format(blob.etag.strip('"')))
        return found

    def list(self, folder: str, prefix: str, deep: bool, watch: Watch) -> dict[str, File]:
        try:
            return self._run(self._list(folder, prefix, deep), watch)
        except NotFound:  # a container is made by the first write to it
            return {}

    async def _in_container(self, write: Callable[[], Awaitable[Any]], container: str) -> None:
        try:
            await write()
        except ResourceNotFoundError:
            with contextlib.suppress(ResourceExistsError):
                await self._fs.service_client.create_container(container, **self._one_attempt())
            await write()

    def put(self, path: str, url: str, watch: Watch, retry: Retry) -> None:
        """In blocks, which are seen only once their list is committed."""
        container, name = self._split(url)
        blob = self._fs.service_client.get_blob_client(container, name)
        parts = Parts(path, _MOST_BLOCKS)
        upload = os.urandom(8).hex()

        def call(method: Callable[..., Awaitable[Any]], *arguments: Any, **options: Any) -> None:
            write = functools.partial(method, *arguments, **options, **self._one_attempt())
            retry(lambda: self._run(self._in_container(write, container), watch))

        def stage(number: int, data: bytes) -> BlobBlock:
            block = f"{upload}-{number:05d}"
            call(blob.stage_block, block, data)
            return BlobBlock(block)

        if parts.size <= parts.part_bytes:
            call(blob.upload_blob, parts.whole(), overwrite=True)
            return
        blocks = parts.send(stage, self._options.get("max_concurrency") or _BLOCKS_AT_ONCE, watch)
        call(blob.commit_block_list, blocks)

    def delete(self, url: str, watch: Watch) -> None:
        blob = self._fs.service_client.get_blob_client(*self._split(url))
        with contextlib.suppress(NotFound):
            self._run(blob.delete_blob(**self._one_attempt()), watch)
