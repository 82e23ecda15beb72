"""Finds a bundle on the Hugging Face hub. It is slow to import."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from litert_executor import storage
from litert_executor.errors import BundleError, Error, OptionError, first_line

_LOGGER = logging.getLogger(__name__)
_LOG_IN = "run `hf auth login`, or set HF_TOKEN"
_SUFFIX = ".litertlm"
_LACKING = "no such file. Give the repository's name alone to see its bundles."


def bundle_in(name: str, revision: str | None) -> str | None:
    """The file of a repository's one bundle. None if the repository is a checkpoint or a LoRA, or has no bundle."""
    try:
        with explaining(name, revision, lacking=_LACKING):
            files = [one.rfilename for one in huggingface_hub.model_info(name, revision=revision).siblings or ()]
    except Error as error:
        if len(_bundles(files := _cached_files(name, revision))) != 1:
            raise
        _LOGGER.warning("%s Meanwhile its %s is used, which was fetched earlier.", error, *_bundles(files))
    if len(bundles := _bundles(files)) > 1:
        listed = "".join(f"\n  {name}/{file}" for file in bundles)
        raise OptionError(f"{name} holds {len(bundles)} bundles. Name one of them:{listed}", option="model")
    return next(iter(bundles), None)


def download_bundle(name: str, file: str, revision: str | None) -> Path:
    try:
        with explaining(name, revision, lacking=_LACKING):
            return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    except Error as error:
        path = Path(name, file)
        raise BundleError(f"The bundle {path} does not exist here, and cannot be fetched. {error}", path=path) from None


def _bundles(files: Sequence[str]) -> list[str]:
    is_checkpoint = any(file.endswith(".safetensors") and "/" not in file for file in files)
    return [] if is_checkpoint else sorted(file for file in files if file.endswith(_SUFFIX))


def _cached_files(name: str, revision: str | None) -> list[str]:
    with contextlib.suppress(errors.LocalEntryNotFoundError, ValueError):
        folder = huggingface_hub.snapshot_download(name, revision=revision, local_files_only=True)
        return [path.relative_to(folder).as_posix() for path in Path(folder).rglob("*")]
    return []


@contextlib.contextmanager
def explaining(name: str, revision: str | None, *, lacking: str) -> Iterator[None]:
    """Says truly why the hub failed. `lacking` follows the name, if it has the repository but not the file."""
    try:
        yield
    except Exception as error:  # the hub's client, its HTTP library and the disk each raise their own kinds
        raise Error(_explained(error, name, revision, lacking)) from None


def _explained(error: BaseException, name: str, revision: str | None, lacking: str) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:  # "not cached" hides the real failure
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    has_token, absent = huggingface_hub.get_token() is not None, f"There is no file or folder {name}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r} on the hub. Give one of its branches, tags or commits."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{name} on the hub has {lacking}"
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
    if isinstance(error, OSError) and error.errno in storage.CANNOT_WRITE:
        return f"{name} cannot be stored in the hub's cache folder: {error.strerror}. Set HF_HOME to another folder."
    if huggingface_hub.is_offline_mode():
        return f"{absent}, and it could not be fetched, since HF_HUB_OFFLINE is set. Check the path, or unset that."
    return f"{absent}, and the hub cannot be reached ({first_line(error)}). Check the path, or the network."
