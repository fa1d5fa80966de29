"""`storage_options` for S3, which fsspec, deltalake and pyiceberg each spell in their own way."""

from collections.abc import Mapping
from typing import Any

_S3 = [  # by library, in that order, and then deltalake's other spellings
    ("key", "aws_access_key_id", "s3.access-key-id", "access_key_id"),
    ("secret", "aws_secret_access_key", "s3.secret-access-key", "secret_access_key"),
    ("token", "aws_session_token", "s3.session-token", "session_token", "aws_token"),
    ("endpoint_url", "aws_endpoint_url", "s3.endpoint", "aws_endpoint", "endpoint"),
    ("region_name", "aws_region", "s3.region", "aws_default_region", "region"),
    ("anon", "aws_skip_signature", "s3.anonymous", "skip_signature"),
]
_FOREIGN = {"allow_http", *(name for row in _S3 for name in row[1:])}


def _respelt(given: Mapping[str, Any], library: int) -> dict[str, Any]:
    names = {name: row[library] for row in _S3 for name in row}
    flat = {**given.get("client_kwargs", {}), **given, "client_kwargs": None}
    return {names.get(key.lower(), key): value for key, value in flat.items() if value is not None}


def _as_text(options: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in options.items()
    }


def for_fsspec(given: Mapping[str, Any]) -> dict[str, Any]:
    foreign = {
        k: v for k, v in given.items() if k.lower() in _FOREIGN or k.lower().startswith(("aws_", "s3."))
    }
    found = {key: value for key, value in _respelt(foreign, 0).items() if key not in foreign}
    if region := found.pop("region_name", None):
        found["client_kwargs"] = {"region_name": region}
    if "anon" in found:
        found["anon"] = str(found["anon"]).lower() == "true"
    return found | {key: value for key, value in given.items() if key not in foreign}


def for_delta(given: Mapping[str, Any]) -> dict[str, str]:
    found = _as_text(_respelt(given, 1))
    return ({"allow_http": "true"} if found.get("aws_endpoint_url", "").startswith("http:") else {}) | found


def for_iceberg(given: Mapping[str, Any]) -> dict[str, str]:
    return _as_text(_respelt(given, 2))
