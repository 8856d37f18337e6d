"""From a URL, `storage_options` and the environment to one of obstore's clients."""

import asyncio
import base64
import os
import re
import string
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from email.utils import parsedate_to_datetime
from functools import partial
from http.client import HTTPException
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

import xxhash

from ..errors import MissingFileError, UserError, first_line
from ..terminal import split_url, text_without_secrets, without_secrets
from .pages import Pages
from .server import Server, is_passing, is_same_origin, probe, runtime, status_of

T = TypeVar("T")

_STORES = {
    **dict.fromkeys(["s3", "s3a"], "S3Store"),
    **dict.fromkeys(["gs", "gcs"], "GCSStore"),
    **dict.fromkeys(["az", "abfs", "abfss"], "AzureStore"),
    **dict.fromkeys(["http", "https", "hf"], "HTTPStore"),
}
# As people know them from s3fs.
_S3_NAMES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
    "endpoint_url": "endpoint",
    "region_name": "region",
    "requester_pays": "request_payer",
}
_RETRIES = {"max_retries": 10**6, "retry_timeout": 300}
_BACKOFF = {"init_backoff": 0.1, "max_backoff": 15, "base": 2}
# No limit on a whole request, which may be a large one: only on silence.
_TIMEOUTS = {"connect_timeout": "10s", "read_timeout": "30s", "timeout": "1h"}
_HUB_REPOSITORY = re.compile(r"hf://((?:datasets/|spaces/|buckets/)?[^/@]+/[^/@]+)(?:@([^/]+))?")

NOT_SAVED = "<not saved in the checkpoint>"
# Any header may hold a key. The id of a KMS key is no secret.
_SECRET_NAME = re.compile(r"(?<!kms_)key|secret|token|password|credential|headers", re.IGNORECASE)
# The parameters of a query that sign it, for S3, CloudFront, Google and bearer tokens.
_SIGNING = (
    r"x-(amz|goog)-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|sig|(access_)?token"
)
# Azure's, which count only beside its "sig".
_SAS = r"s(v|s|rt?|p|pr|t|e|es|ip|i|dd|k\w+|[au]oid|cid)"


class RemoteError(UserError, OSError):
    """A request that failed for good."""


class DeniedError(RemoteError, PermissionError):
    """A 403. To those who may not list a bucket, it is also the answer for a missing key."""


class OutageError(RemoteError):
    """The retries ran out, so nothing is known of the object."""


class Version(NamedTuple):
    size: int
    # None if a listing gave only the size.
    tag: str | None


@dataclass(eq=False, repr=False)
class Access:
    """How to reach one bucket, repository or server, and what has been seen of it."""

    root: str
    options: dict[str, Any]
    query: str = ""
    login: str = ""
    # The URL as it was given, but for its login and query.
    given: str = ""
    opened: float = field(default_factory=time.time)
    seen: dict[str, Version] = field(default_factory=dict)
    # Of the objects that have neither an ETag nor a date.
    digests: dict[str, str] = field(default_factory=dict)
    # The addresses that are known not to redirect to another host.
    direct: set[str] = field(default_factory=set)
    # The local copies that this process has opened, by address.
    pages: dict[str, Pages] = field(default_factory=dict)
    # A worker process must know that the address is right.
    is_reached: bool = False

    def __post_init__(self) -> None:
        self.scheme = self.root.partition(":")[0]
        self.is_bucket = _STORES[self.scheme] != "HTTPStore"
        given = self.options.get("client_options", {}).get("default_headers", {})
        names = {name.lower() for name in [*given, *self.options.get("headers", {})]}
        # The client keeps these two from another host, and sends on the rest.
        names -= {"authorization", "cookie"}
        self._has_own_headers = bool(names) and self.scheme.startswith("http")
        prefixes = ("AWS_", "GOOGLE_", "AZURE_", "HF_")
        usual = [item for item in os.environ.items() if item[0].startswith(prefixes)]
        self._server_key = repr([self.root, self.options, self.login, usual])

    def __getstate__(self) -> dict[str, Any]:
        # Requests under way add to it.
        return vars(self) | {"seen": self.seen.copy(), "direct": self.direct.copy(), "pages": {}}

    def client(self, url: str | None = None, *, retries_itself: bool = False) -> Any:
        """obstore's store for `url`, which is the root unless given."""
        clients, key = runtime().clients, (self._server_key, self.query, url, retries_itself)
        if key not in clients:
            clients.setdefault(key, self._connect(url or self.root, retries_itself))
        return clients[key]

    def hub(self) -> Any:
        from huggingface_hub import HfFileSystem

        given: dict[str, Any] = {name: self.options.get(name) for name in ("endpoint", "token")}
        return HfFileSystem(**given, skip_instance_cache=True)

    async def send(
        self, address: str, ask: Callable[[], Awaitable[T]], size: int | None = None
    ) -> T:
        """Every request goes through here. A read gives the `size` that it expects."""

        async def ask_if_direct() -> T:
            await asyncio.to_thread(self._check_is_direct, address)
            return await ask()

        with self.failures(address):
            if self._server_key not in (servers := runtime().servers):
                servers[self._server_key] = Server(self.root, self._retries())
            server = servers[self._server_key]
            server.is_reached |= self.is_reached
            try:
                is_unsure = self._has_own_headers and address not in self.direct
                wait = partial(self._retry_after, address)
                return await server.send(
                    ask_if_direct if is_unsure else ask, self._cause, wait, size
                )
            finally:
                self.is_reached = server.is_reached

    def _probe(self, url: str) -> Any:
        client = self.client().client_options
        if "proxy_url" in client:
            raise OSError("a probe would go around the proxy")
        return probe(quote(url, safe=string.punctuation), client.get("default_headers", {}))

    def _check_is_direct(self, address: str) -> None:
        try:
            reply = self._probe((self.query and f"{address}?{self.query}") or address)
        except (OSError, HTTPException):
            return  # the request itself will name the cause
        if not is_same_origin(address, reply.url):
            raise RemoteError(
                f"{address} redirects to another host, which would be sent your headers. Pass the "
                "URL that it leads to, or no header but Authorization and Cookie."
            )
        if reply.status < 400 or reply.status in (404, 416):
            self.direct.add(address)

    def _retry_after(self, address: str, error: Exception) -> float:
        """In seconds. obstore shows no headers, so the refused URL is asked once more."""
        headers = getattr(getattr(error, "response", None), "headers", {})
        with suppress(Exception):
            if found := re.search(r"Error performing \w+ (http\S+)", str(error)):
                url = found[1]
                # A bucket may check the signature before it asks anyone to wait.
                with suppress(Exception):
                    key, expiry = address[len(self.root) :].strip("/"), timedelta(minutes=1)
                    if self.is_bucket and not self.options.get("anon"):
                        url = runtime().obstore.sign(self.client(), "GET", key, expiry)
                headers = self._probe(url).headers
            if (value := headers["Retry-After"]).isdigit():
                return float(value)
            return max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
        return 0

    @property
    def variant(self) -> str:
        """A hash of the query without its signature, since the rest may choose the data."""
        pairs = {pair: pair.partition("=")[0].lower() for pair in self.query.split("&") if pair}
        signing = f"{_SIGNING}|{_SAS}" if "sig" in pairs.values() else _SIGNING
        rest = "&".join(pair for pair, name in pairs.items() if not re.fullmatch(signing, name))
        return rest and xxhash.xxh3_64_hexdigest(rest.encode())

    @contextmanager
    def failures(self, address: str) -> Iterator[None]:
        """The client's errors as `OSError`s. They may quote secrets, so none is chained."""
        try:
            yield
        except (UserError, FileExistsError):
            raise
        except Exception as error:
            status = status_of(error)
            # obstore takes a 405 for a missing file.
            if isinstance(error, FileNotFoundError) and status != 405:
                raise MissingFileError(f"{address} does not exist. Check the URL.") from None
            kind, hint = (
                RemoteError,
                "Check the URL, and the endpoint, region and storage_options=.",
            )
            if is_passing(error):
                kind = OutageError
                hint = "The retries ran out. Check the address, the connection and the server."
            elif status in (401, 403):
                kind = DeniedError if status == 403 else RemoteError
                hint = "Check the credentials, in the environment or in storage_options=."
            elif re.search("Range request not supported|non-partial|Content-Range", str(error)):
                hint = "The server must honour Range. Download the file, and pass its path."
            raise kind(f"{address}: {self._cause(error)}. {hint}") from None

    def _cause(self, error: Exception) -> str:
        # obstore's first line says only that a request failed, and its details say why.
        reason = re.search(r'message: "(.+)"|\b(TimedOut|IncompleteMessage)\b', str(error))
        text = first_line(error)
        # A reply's body may echo any secret, even a redirect's, so only its error code is kept.
        if status := re.match(r".*?status code: \d{3}[^:]*", text):
            text, reason = status[0], re.search(r"<Code>(\w+)</Code>", str(error))
        text += f" ({reason[1] or reason[2]})" if reason else ""
        usual = {
            name: one for name, one in os.environ.items() if name.startswith(("AWS_", "AZURE_"))
        }
        secrets = [
            value for name, value in _leaves(self.options | usual) if _SECRET_NAME.search(name)
        ]
        secrets += [self.query, *(pair.partition("=")[2] for pair in self.query.split("&"))]
        text = text_without_secrets(text)
        for secret in secrets:
            if isinstance(secret, str) and len(secret) >= 6:
                text = text.replace(secret, "***").replace(unquote(secret), "***")
        return text

    def _retries(self) -> dict[str, Any]:
        given = dict(self.options.get("retry_config", {}))
        return _durations(_RETRIES | given | {"backoff": _BACKOFF | dict(given.get("backoff", {}))})

    def _connect(self, url: str, retries_itself: bool) -> Any:
        config = {name: one for name, one in self.options.items() if name != "retry_config"}
        client: dict[str, Any] = _TIMEOUTS | _durations(config.pop("client_options", {}))
        retries = self._retries() if retries_itself else {"max_retries": 0}
        headers = {**client.pop("default_headers", {}), **config.pop("headers", {})}
        if "anon" in config:
            config["skip_signature"] = config.pop("anon")
        if self.scheme == "hf":
            url, hub_headers = _hub_files(
                url, config.pop("endpoint", None), config.pop("token", None)
            )
            headers |= hub_headers
        elif _STORES[self.scheme] == "S3Store":
            config = _s3_config(config)
        elif _STORES[self.scheme] == "GCSStore":
            url = url.replace("gcs://", "gs://")
        elif self.is_bucket and self.query:
            config["sas_key"] = self.query
        elif self.query:
            url = f"{url}?{self.query}"
        if self.login:
            login = self.login if ":" in self.login else f"{self.login}:"
            headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        endpoints = [
            value
            for name, value in [*config.items(), *(os.environ.items() if self.is_bucket else ())]
            if "endpoint" in name.lower() or "base_url" in name.lower()
        ]
        is_plain = any(str(one).startswith("http://") for one in [url, *endpoints])
        client.setdefault("allow_http", config.pop("allow_http", is_plain))
        if headers:
            client["default_headers"] = headers
        store = getattr(runtime().obstore._store, _STORES[self.scheme])
        config |= {"client_options": client, "retry_config": retries}
        if _STORES[self.scheme] == "S3Store":
            # from_url cannot pass aws_endpoint_url_s3 on.
            return store(url.partition("://")[2], **config)
        return store.from_url(url, **config)


def parse(url: str, options: Mapping[str, Any] | None) -> tuple[str, Access]:
    """The address, which holds no secret, and the rest."""
    given, login, query = split_url(url)
    scheme, _, rest = given.partition("://")
    if (scheme := scheme.lower()) not in _STORES:
        raise UserError(
            f"{given}: {scheme}:// is not supported. Pass a path, or a URL that "
            "starts with s3://, gs://, az://, hf://, http:// or https://."
        )
    if options is not None and not isinstance(options, Mapping):
        raise UserError('storage_options is not valid. Pass a mapping, like {"region": "auto"}.')
    if lost := [name[1:] for name, value in _leaves(options or {}) if value == NOT_SAVED]:
        raise UserError(
            f"storage_options had {' and '.join(lost)} for its endpoint. Secrets are not saved: "
            "pass them again, or remove them to send the environment's there."
        )
    if login and not scheme.startswith("http"):
        raise UserError(f"{given} takes no login in the URL. Pass it in storage_options=.")
    address = f"{scheme}://{rest.rstrip('/')}"
    found = (_HUB_REPOSITORY if scheme == "hf" else re.compile(r"\w+://[^/]+")).match(address)
    if found is None:
        example = "datasets/owner/name" if scheme == "hf" else "bucket"
        raise UserError(f"{address} is not complete. Pass a URL like {scheme}://{example}/folder.")
    return address, Access(
        found[0], dict(options or {}), query, unquote(login), f"{scheme}://{rest}"
    )


def _hub_files(root: str, endpoint: str | None, token: Any) -> tuple[str, dict[str, str]]:
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    found = _HUB_REPOSITORY.match(root)
    assert found is not None
    url = f"{(endpoint or constants.ENDPOINT).rstrip('/')}/{found[1]}/resolve"
    if not found[1].startswith("buckets/"):
        url += "/" + quote(unquote(found[2] or "main"), safe="")
    return url, build_hf_headers(token=token)


def _s3_config(given: dict[str, Any]) -> dict[str, Any]:
    """obstore reads the AWS variables, but not profiles."""
    given = {**given.pop("client_kwargs", {}), **given}
    names = (name.lower().removeprefix("aws_") for name in given)
    config = {
        _S3_NAMES.get(name, name): one for name, one in zip(names, given.values(), strict=True)
    }
    config = {name: value for name, value in config.items() if value is not None}
    env, profile = os.environ, config.pop("profile", None)
    if "access_key_id" in config or "secret_access_key" in config:
        config = _with_own_keys(config)
    has_keys = any(config.get(name) for name in ("skip_signature", "credential_provider")) or (
        not profile and any(env.get(name) for name in ("AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"))
    )
    files = [
        env.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        env.get("AWS_CONFIG_FILE", "~/.aws/config"),
    ]
    if (
        profile
        or env.get("AWS_PROFILE")
        or any(os.path.isfile(os.path.expanduser(f)) for f in files)
    ):
        config = _from_profile(profile, has_keys) | config
    if endpoint := config.pop("endpoint_url_s3", config.get("endpoint")):
        # This name outranks the other, also when it comes from the environment.
        config["aws_endpoint_url_s3"] = endpoint
    return config


def _with_own_keys(config: dict[str, Any]) -> dict[str, Any]:
    """As a provider, or obstore would add the environment's session token to the keys."""
    key, secret, token = (config.pop(_S3_NAMES[name], None) for name in ("key", "secret", "token"))
    if not (key and secret):
        raise RemoteError("storage_options= has only one of key and secret. Pass both, or neither.")
    keys = {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": None}
    return {"credential_provider": keys.copy, "skip_signature": False} | config


def _from_profile(profile: str | None, has_keys: bool) -> dict[str, Any]:
    """Its region and endpoint hold wherever the keys come from."""
    try:
        import boto3
        import botocore.config
    except ImportError:
        if has_keys and not profile:
            return {}
        raise RemoteError(
            'Reading an AWS profile needs boto3: pip install "lm-datamodules[aws]". Or set '
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        ) from None
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session(profile_name=profile, region_name=os.environ.get("AWS_REGION"))
    config: dict[str, Any] = {"region": session.region_name} if session.region_name else {}
    if not has_keys:
        # boto3 renews temporary keys at the latest 10 minutes before they lapse.
        config["credential_provider"] = Boto3CredentialProvider(session, ttl=timedelta(minutes=10))
    unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED)
    endpoint = session.client("s3", config=unsigned).meta.endpoint_url
    is_usual = re.fullmatch(r"https://s3(\.[\w-]+)?\.amazonaws\.com", endpoint)
    return config if is_usual else config | {"endpoint": endpoint}


def _durations(config: Mapping[str, Any]) -> dict[str, Any]:
    """YAML has no timedelta, so seconds do."""
    converted = dict(config)
    for name, value in config.items():
        if isinstance(value, Mapping):
            converted[name] = _durations(value)
        elif name.endswith(("timeout", "_backoff", "_interval")) and isinstance(value, int | float):
            converted[name] = timedelta(seconds=value)
    return converted


def _leaves(options: Mapping[str, Any], within: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        path = f"{within}.{name}"
        yield from _leaves(value, path) if isinstance(value, Mapping) else [(path, value)]


def public_options(options: Any) -> Any:
    """What may be saved of `storage_options`: where the data is, but not how to get in.

    Beside an endpoint, a key becomes `NOT_SAVED`, or a rerun would send it the environment's.
    """
    names = [name for name, one in _leaves(options) if one] if isinstance(options, Mapping) else []
    has_endpoint = any(re.search("endpoint|base_url", name.lower()) for name in names)

    def public(name: str, value: Any) -> Any:
        if _SECRET_NAME.search(name) and not isinstance(value, bool):
            return NOT_SAVED if value and has_endpoint and "headers" not in name else None
        if isinstance(value, Mapping):
            kept = {key: public(str(key), one) for key, one in value.items()}
            return {key: one for key, one in kept.items() if one is not None} or None
        if isinstance(value, timedelta):
            return value.total_seconds()
        return without_secrets(value) if isinstance(value, str) else value

    return public("", options)
