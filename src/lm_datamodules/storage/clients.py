"""From a URL, `storage_options` and the environment to one of obstore's clients."""

import base64
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from ..errors import MissingFileError, UserError, first_line
from .runtime import runtime
from .urls import without_secrets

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
_RETRIES = {"max_retries": 10, "retry_timeout": 120}
# No limit on a whole request, which may be a large one: only on silence.
_TIMEOUTS = {"connect_timeout": "10s", "read_timeout": "30s", "timeout": "1h"}
_HUB_REPOSITORY = re.compile(r"hf://((?:datasets/|spaces/|buckets/)?[^/@]+/[^/@]+)(?:@([^/]+))?")


class RemoteError(UserError, OSError):
    """A request that failed for good."""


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
    opened: float = field(default_factory=time.time)
    seen: dict[str, Version] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.scheme = self.root.partition(":")[0]
        self.is_bucket = _STORES[self.scheme] != "HTTPStore"
        prefixes = ("AWS_", "GOOGLE_", "AZURE_", "HF_")
        usual = [item for item in os.environ.items() if item[0].startswith(prefixes)]
        self._client_key = repr([self.root, self.options, self.query, self.login, usual])

    def __getstate__(self) -> dict[str, Any]:
        # Requests under way add to it.
        return vars(self) | {"seen": self.seen.copy()}

    def client(self) -> Any:
        clients = runtime().clients
        if self._client_key not in clients:
            clients.setdefault(self._client_key, self._connect())
        return clients[self._client_key]

    def hub(self) -> Any:
        from huggingface_hub import HfFileSystem

        given: dict[str, Any] = {name: self.options.get(name) for name in ("endpoint", "token")}
        return HfFileSystem(**given, skip_instance_cache=True)

    @contextmanager
    def failures(self, address: str, hint: str = "") -> Iterator[None]:
        """The client's errors as `OSError`s. They may quote secrets, so none is chained."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            kind = type(error).__name__
            if isinstance(error, FileNotFoundError) or kind == "NotFoundError":
                raise MissingFileError(f"{address} does not exist. Check the URL.") from None
            if kind in ("AlreadyExistsError", "PreconditionError"):
                raise FileExistsError(f"{address} exists already.") from None
            if kind in ("PermissionDeniedError", "UnauthenticatedError"):
                hint = "Check the credentials, in the environment or in storage_options=."
            hint = hint or "Check the connection, and the endpoint, region and storage_options=."
            raise RemoteError(f"{address}: {self._censored(first_line(error))}. {hint}") from None

    def _censored(self, text: str) -> str:
        named = re.compile("key|secret|token|password|authorization|cookie", re.IGNORECASE)
        usual = [item for item in os.environ.items() if item[0].startswith(("AWS_", "AZURE_"))]
        secrets = [value for name, value in [*_leaves(self.options), *usual] if named.search(name)]
        secrets += [self.query, *(pair.partition("=")[2] for pair in self.query.split("&"))]
        text = without_secrets(text)
        for secret in secrets:
            if isinstance(secret, str) and len(secret) >= 6:
                text = text.replace(secret, "***").replace(unquote(secret), "***")
        return text

    def _connect(self) -> Any:
        config, url = dict(self.options), self.root
        client: dict[str, Any] = _TIMEOUTS | dict(config.pop("client_options", {}))
        retries = _durations(_RETRIES | dict(config.pop("retry_config", {})))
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
            url = f"{url}/?{self.query}"
        if self.login:
            headers["Authorization"] = f"Basic {base64.b64encode(self.login.encode()).decode()}"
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
        return store.from_url(url, client_options=client, retry_config=retries, **config)


def parse(url: str, options: Mapping[str, Any] | None) -> tuple[str, Access]:
    """The address, which holds no secret, and the rest."""
    scheme, _, rest = url.partition("://")
    if (scheme := scheme.lower()) not in _STORES:
        raise UserError(
            f"{without_secrets(url)}: {scheme}:// is not supported. Pass a path, or a URL that "
            "starts with s3://, gs://, az://, hf://, http:// or https://."
        )
    if options is not None and not isinstance(options, Mapping):
        raise UserError('storage_options is not valid. Pass a mapping, like {"region": "auto"}.')
    query = login = ""
    if scheme in ("http", "https"):
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        rest, query = host + parts.path, parts.query
    elif re.search(r"\?[^/]*=", rest):  # a lone "?" is a glob's
        rest, _, query = rest.partition("?")
    address = f"{scheme}://{rest.rstrip('/')}"
    found = (_HUB_REPOSITORY if scheme == "hf" else re.compile(r"\w+://[^/]+")).match(address)
    if found is None:
        example = "datasets/owner/name" if scheme == "hf" else "bucket"
        raise UserError(f"{address} is not complete. Pass a URL like {scheme}://{example}/folder.")
    return address, Access(found[0], dict(options or {}), query, unquote(login))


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
    has_keys = any(
        config.get(name) for name in ("access_key_id", "skip_signature", "credential_provider")
    ) or any(env.get(name) for name in ("AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"))
    files = [
        env.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        env.get("AWS_CONFIG_FILE", "~/.aws/config"),
    ]
    has_profile = env.get("AWS_PROFILE") or any(
        os.path.exists(os.path.expanduser(f)) for f in files
    )
    if profile or (has_profile and not has_keys):
        config = _from_profile(profile) | config
    return {"copy_if_not_exists": "multipart"} | config


def _from_profile(profile: str | None) -> dict[str, Any]:
    try:
        import boto3
    except ImportError:
        raise RemoteError(
            'Reading an AWS profile needs boto3: pip install "lm-datamodules[aws]". Or set '
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        ) from None
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session(profile_name=profile)
    # boto3 renews temporary keys at the latest 10 minutes before they lapse.
    config = {"credential_provider": Boto3CredentialProvider(session, ttl=timedelta(minutes=10))}
    endpoint = session.client("s3").meta.endpoint_url
    return config if endpoint.endswith(".amazonaws.com") else config | {"endpoint": endpoint}


def _durations(config: Mapping[str, Any]) -> dict[str, Any]:
    """YAML has no timedelta, so seconds do."""
    converted = dict(config)
    for name, value in config.items():
        if isinstance(value, Mapping):
            converted[name] = _durations(value)
        elif name.endswith(("_timeout", "_backoff")) and isinstance(value, int | float):
            converted[name] = timedelta(seconds=value)
    return converted


def _leaves(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        yield from _leaves(value) if isinstance(value, Mapping) else [(name, value)]
