"""`storage_options` for S3, which fsspec, deltalake and pyiceberg each spell in their own way."""

from collections.abc import Mapping
from typing import Any

_S3 = [  # by library, in that order
    ("key", "aws_access_key_id", "s3.access-key-id"),
    ("secret", "aws_secret_access_key", "s3.secret-access-key"),
    ("token", "aws_session_token", "s3.session-token"),
    ("endpoint_url", "aws_endpoint_url", "s3.endpoint"),
    ("region_name", "aws_region", "s3.region"),
]


def _respelt(given: Mapping[str, Any], library: int) -> dict[str, Any]:
    names = {name: row[library] for row in _S3 for name in row}
    flat = {**given.get("client_kwargs", {}), **given}
    return {names.get(key.lower(), key): value for key, value in flat.items() if key != "client_kwargs"}


def for_fsspec(given: Mapping[str, Any]) -> dict[str, Any]:
    foreign = {
        key: given[key]
        for key in given
        if key.lower().startswith(("aws_", "s3.")) or key.lower() == "allow_http"
    }
    found = {key: value for key, value in _respelt(foreign, 0).items() if key not in foreign}
    if region := found.pop("region_name", None):
        found["client_kwargs"] = {"region_name": region}
    return found | {key: value for key, value in given.items() if key not in foreign}


def for_delta(given: Mapping[str, Any]) -> dict[str, str]:
    found = {key: str(value) for key, value in _respelt(given, 1).items()}
    if found.pop("anon", "False") == "True":
        found["aws_skip_signature"] = "true"
    return ({"allow_http": "true"} if found.get("aws_endpoint_url", "").startswith("http:") else {}) | found


def for_iceberg(given: Mapping[str, Any]) -> dict[str, str]:
    return {"s3.anonymous" if key == "anon" else key: str(value) for key, value in _respelt(given, 2).items()}
