"""The secret of a job that another launcher started."""

import contextlib
import os
import secrets
import stat
import tempfile


def secret_path() -> str:
    return os.path.join(os.path.expanduser("~"), ".roundel", "secret")


def user_secret() -> bytes:
    """Return ROUNDEL_SECRET, or else what the user's private file holds, which is made on first use."""
    if given := os.environ.get("ROUNDEL_SECRET"):
        return os.fsencode(given)
    path = secret_path()
    try:
        if not os.path.exists(path):
            _create(path)
        with open(path, "rb") as file:
            mode = os.fstat(file.fileno()).st_mode
            secret = file.read().strip()
    except OSError as error:
        raise ValueError(f"cannot use {path} ({error.strerror}); set ROUNDEL_SECRET on every rank") from None
    if mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise ValueError(f"{path} is open to other users; run `chmod 600` on it, or set ROUNDEL_SECRET")
    if not secret:
        raise ValueError(f"{path} is empty; delete it to have a new secret made, or set ROUNDEL_SECRET")
    return secret


def _create(path: str) -> None:
    folder = os.path.dirname(path)
    os.makedirs(folder, mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=folder) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        # Of ranks that start together only one makes the link, even on NFS, and none sees half a file.
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
