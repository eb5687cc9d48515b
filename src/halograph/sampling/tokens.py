"""The secret that a sampler asks for. Other accounts reach loopback too, so it always needs one."""

import os
import secrets
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from halograph.base.errors import HalographError
from halograph.sampling.address import Address

VARIABLE = "HALOGRAPH_TOKEN"


def token_for(address: Address) -> str | None:
    """From the environment, since a command line is there for all to read. Without that, this
    account's own on loopback, and None elsewhere: the account's token never leaves the machine."""
    text = os.environ.get(VARIABLE, "").strip()
    if not (text.isascii() and text.isprintable()):
        raise HalographError(f"{VARIABLE} must be one line of ASCII.")
    return text or (_own_token() if address.is_loopback else None)


def _own_token() -> str:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    path = Path(state, "halograph", "token")
    try:
        if not path.exists():
            _create(path)
        text, mode = path.read_bytes().strip(), path.stat().st_mode
    except OSError as error:
        raise HalographError(
            f"Cannot keep the samplers' token in {path}: {error.strerror}. Set {VARIABLE} to a "
            "long random text, for the sampler and for its trainers."
        ) from None
    if mode & (stat.S_IRWXG | stat.S_IRWXO) or not text.isalnum():
        raise HalographError(
            f"The samplers' token in {path} is damaged, or open to other accounts. Delete it, and "
            "start the samplers again."
        )
    return text.decode()


def _create(path: Path) -> None:
    """Of processes that start together, all get the first one's token, and none an empty file."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as staged:  # Only its owner reads it.
        print(secrets.token_hex(32), file=staged, flush=True)
        with suppress(FileExistsError):
            path.hardlink_to(staged.name)
