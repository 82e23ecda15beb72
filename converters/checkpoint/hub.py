"""Downloads from the Hugging Face hub, and says truly why it could not."""

import contextlib
import errno
from collections.abc import Iterable, Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors, try_to_load_from_cache

from converters.checkpoint.files import first_line
from litert_executor.conversion import ADAPTER_CONFIG, NAMED_TEMPLATES
from litert_executor.errors import Error

CONFIGS = ("config.json", ADAPTER_CONFIG)
_TEMPLATES = f"{NAMED_TEMPLATES}/"  # the only subfolder that is a part of the checkpoint
_LOG_IN = "run `hf auth login`, or set HF_TOKEN"


def commit_of(name: str, revision: str | None) -> str:
    """The commit that a config file comes from. A mirror's page of a repository may name one that it does not hold."""
    with _explaining(name, revision):
        cached = [one for one in CONFIGS if isinstance(try_to_load_from_cache(name, one, revision=revision), str)]
        # Where no hub answers, a question fails at once. A download would try for half a minute, unless it is cached.
        has_model = CONFIGS[0] in cached if cached else huggingface_hub.file_exists(name, CONFIGS[0], revision=revision)
        config = huggingface_hub.hf_hub_download(name, CONFIGS[0] if has_model else ADAPTER_CONFIG, revision=revision)
    return Path(config).parent.name


def download(name: str, commit: str, patterns: Iterable[str]) -> Path:
    """The folder of the files that fit `patterns`."""
    # A star also matches slashes. So this leaves out every subfolder whose name leaves the templates' at some letter.
    subfolders = [f"{_TEMPLATES[:end]}[!{letter}]*/*" for end, letter in enumerate(_TEMPLATES)]
    with _explaining(name, commit):
        folder = huggingface_hub.snapshot_download(
            name, revision=commit, allow_patterns=list(patterns), ignore_patterns=subfolders
        )
    return Path(folder)


@contextlib.contextmanager
def _explaining(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client, its HTTP library and the disk each raise their own kinds
        raise Error(_explained(error, name, revision)) from None


def _explained(error: BaseException, name: str, revision: str | None) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:  # "not cached" hides the real failure
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    has_token, absent = huggingface_hub.get_token() is not None, f"There is no file or folder {name}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r} on the hub. Give one of its branches, tags or commits."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return (
            f"{name} on the hub has neither config.json nor {ADAPTER_CONFIG}. Name a transformers checkpoint or a LoRA."
        )
    if isinstance(error, errors.GatedRepoError) and not has_token:
        return f"{name} is gated, and no token is set. Accept its licence on its page at the hub, then {_LOG_IN}."
    if status == 401 and has_token:
        return f"The hub does not take your token for {name}: it is wrong or has expired. To renew it, {_LOG_IN}."
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated, and your account has not been granted it. Accept its licence on its page at the hub."
    if status == 401:  # the hub does not tell a stranger which private repositories there are
        return f"{absent}, and no public repository of that name. Check the name; if it is private, {_LOG_IN}."
    if status == 404:
        return f"{absent}, and the hub has no repository of that name that you may see. Check the name."
    if status == 403:
        return f"The hub, or a proxy before it, forbids {name} (403). Check that your token may read it, and the proxy."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return f"{name} cannot be stored in the hub's cache folder: {error.strerror}. Set HF_HOME to another folder."
    if huggingface_hub.is_offline_mode():
        return f"{absent}, and it could not be fetched, since HF_HUB_OFFLINE is set. Check the path, or unset that."
    return f"{absent}, and the hub cannot be reached ({first_line(error)}). Check the path, or the network."
