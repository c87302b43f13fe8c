"""The botocore client that s3fs makes from the user's options and environment: its calls, signatures and errors."""

import os
import ssl
from collections.abc import Coroutine
from typing import Any, NamedTuple, TypeVar

import s3fs
from botocore import exceptions as boto
from botocore.httpsession import get_cert_path

from shardflow.errors import NotFound, StorageError
from shardflow.storage.backend import Transient, describe
from shardflow.storage.recent import Addresses, Renewal
from shardflow.storage.transport.addresses import Proxies
from shardflow.storage.transport.answers import Refusal, sort_refusal
from shardflow.storage.transport.connections import MOST_IDLE, Connections
from shardflow.storage.waiting import Watch

T = TypeVar("T")

_ACCESS = (
    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE; "
    'for a public bucket pass storage_options={"anon": True} or --anonymous'
)
_TRUST = "AWS_CA_BUNDLE names the certificates to trust"
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"}
_THROTTLED = {"SlowDown", "SlowDownRead", "SlowDownWrite", "Throttling", "ThrottlingException", "RequestLimitExceeded"}
_PASSING = {"RequestTimeout", "IncompleteBody", "BadDigest"}
_NETWORK = (boto.ConnectionError, boto.HTTPClientError, boto.CredentialRetrievalError, boto.IncompleteReadError)
_WRITING = ("put_object", "create_multipart_upload", "upload_part", "complete_multipart_upload")
_OPTIONS_OF_AIOHTTP = {"connector_args", "http_session_cls", "proxies_config"}
_SIGNATURE_SECONDS = 30.0  # S3 Express renews its sessions with only 45 s to spare
_PARTS_AT_ONCE = 8
_LONGEST_TIMEOUT = 24 * 3600.0


class Signed(NamedTuple):
    """A GET of a whole object, ready to send. Range and If-Match can be added: a signature need not cover them."""

    url: str
    headers: dict[str, str]


class LostUpload(StorageError):
    """The server does not know the multipart upload."""


class _Intercepted(Exception):
    """Carries a signed request out of botocore, in the place of sending it."""


def _intercept(request: Any, **_: Any) -> None:
    if "Range" not in request.headers:  # every read that is meant to be sent has one
        headers = {
            name: value.decode() if isinstance(value, bytes) else value for name, value in request.headers.items()
        }
        raise _Intercepted(Signed(request.url, headers))


def split(url: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


class Client:
    """Owns the s3fs file system, and makes a new one when credentials expire."""

    def __init__(self, options: dict[str, Any], stall: float) -> None:
        config = {
            "max_pool_connections": MOST_IDLE,
            "connect_timeout": stall,
            "read_timeout": stall,
            "retries": {"total_max_attempts": 1},
            **options.get("config_kwargs", {}),
        }
        self._options = {**options, "config_kwargs": config, "skip_instance_cache": True, "use_listings_cache": False}
        self.stall = config["read_timeout"] or _LONGEST_TIMEOUT
        self._renewal = Renewal()
        self._connect()
        # None where the options are such that only aiobotocore can follow them.
        self.connections = self._plain_connections(config)

    def _connect(self) -> None:
        self._fs = s3fs.S3FileSystem(**self._options)
        self.signatures: Addresses[Signed] = Addresses(_SIGNATURE_SECONDS)

    def _renew(self) -> None:
        """A new session reads the credentials again."""
        self._renewal.run(self._connect)

    @property
    def loop(self) -> Any:
        return self._fs.loop

    @property
    def parts_at_once(self) -> int:
        return self._options.get("max_concurrency") or _PARTS_AT_ONCE

    def _plain_connections(self, config: dict[str, Any]) -> Connections | None:
        proxies = Proxies(config.get("proxies"))
        if config.keys() & _OPTIONS_OF_AIOHTTP or not proxies.are_plain:
            return None
        timeout = config["connect_timeout"] or _LONGEST_TIMEOUT
        return Connections(self.stall, proxies, _Tls(self._fs).make, _TRUST, timeout, config["max_pool_connections"])

    def call(self, method: str, bucket: str, watch: Watch, **arguments: Any) -> Any:
        """One attempt at one of botocore's methods."""
        return self._run(self._call(method, bucket, arguments), watch)

    async def _call(self, method: str, bucket: str, arguments: dict[str, Any]) -> Any:
        fs = self._fs
        await fs.set_session()
        client = await fs.get_s3(bucket)
        client.meta.events.register_last("before-send.s3.GetObject", _intercept, unique_id="shardflow")
        # The user's extra arguments are for writing, but for the key to an encrypted object.
        extra = {
            name: value
            for name, value in fs.s3_additional_kwargs.items()
            if method in _WRITING or name.startswith(("SSECustomer", "RequestPayer"))
        }
        model = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method])
        known = {name: value for name, value in (extra | fs.req_kw).items() if name in model.input_shape.members}
        return await getattr(client, method)(Bucket=bucket, **arguments | known)

    def _run(self, work: Coroutine[Any, Any, T], watch: Watch) -> T:
        try:
            return watch.on_loop(self._fs.loop, work)
        except _Intercepted:
            raise
        except Exception as error:
            raise self._sort_error(error) from None

    def sign(self, url: str, watch: Watch) -> Signed:
        """botocore builds the request just as if it were to send it, so every option and kind of credential applies."""
        signatures = self.signatures  # those of a session that is renewed meanwhile go with it
        bucket, key = split(url)
        try:
            self.call("get_object", bucket, watch, Key=key)
        except _Intercepted as intercepted:
            return signatures.put(url, intercepted.args[0])
        raise StorageError("a hook in the botocore session answers requests by itself")

    def sort(self, refusal: Refusal, code: str) -> Exception:
        if code in _EXPIRED:
            self._renew()
            return Transient(f"{code} (HTTP {refusal.status}); renew the credentials")
        if code in _PASSING or refusal.status == 200:
            return Transient(f"{code} (HTTP {refusal.status})")
        if code == "NoSuchBucket":
            return StorageError("no such bucket; check its name and the endpoint, or create it")
        if code == "NoSuchUpload":
            return LostUpload("the server keeps losing the upload; check the bucket's lifecycle rules")
        if refusal.status == 404:
            return NotFound("no such object; check the URL")
        access = f"check the bucket's policy and the credentials: {_ACCESS}"
        return sort_refusal(refusal, access, code, throttled=code in _THROTTLED)

    def _sort_error(self, error: Exception) -> Exception:
        if isinstance(error, boto.ClientError):
            metadata = error.response.get("ResponseMetadata", {})
            refusal = Refusal(metadata.get("HTTPStatusCode", 500), metadata.get("HTTPHeaders", {}))
            if refusal.status == 416:
                return PastEnd()
            sorted_error = self.sort(refusal, error.response.get("Error", {}).get("Code", ""))
            is_unexplained = type(sorted_error) is StorageError and refusal.status != 404
            return StorageError(describe(error)) if is_unexplained else sorted_error
        if isinstance(error, (boto.NoCredentialsError, boto.PartialCredentialsError)):
            self._renew()  # there may be some by the next time
            return StorageError(f"no credentials; {_ACCESS}")
        if isinstance(error, boto.SSLError) and "CERTIFICATE" in str(error):
            return StorageError(f"{describe(error)}; {_TRUST}")
        if isinstance(error, _NETWORK) or not isinstance(error, (boto.BotoCoreError, ValueError, TypeError)):
            return Transient(describe(error))
        return StorageError(describe(error))


class PastEnd(Exception):
    """The range starts after the object's last byte."""


class _Tls:
    """Trusts what botocore would. Its session is there by the first connection, since signing comes first."""

    def __init__(self, fs: Any) -> None:
        self._fs = fs

    def make(self) -> ssl.SSLContext:
        fs = self._fs
        fs.connect()
        verify = fs.client_kwargs.get("verify")
        if verify is None:
            verify = fs.session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE", True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if verify:
            path = get_cert_path(verify)
            context.load_verify_locations(**{"capath" if os.path.isdir(path) else "cafile": path})
        else:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        if certificate := fs.config_kwargs.get("client_cert"):
            context.load_cert_chain(*([certificate] if isinstance(certificate, str) else certificate))
        return context
