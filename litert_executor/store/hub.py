"""Bundles and commits on the Hugging Face hub, or in its cache. This module is slow to import."""

import contextlib
import logging
import queue
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from litert_executor.errors import BundleError, Error, OptionError, first_line
from litert_executor.store import storage

_LOGGER = logging.getLogger(__name__)
_LOG_IN = "run `hf auth login`, or set HF_TOKEN"
_SUFFIX = ".litertlm"
_NO_SUCH_FILE = "no such file. Give the repository's name alone to see its bundles."
_TIMEOUT = 3.0  # seconds that the hub has to answer, when there is a cached copy to fall back on


def current_commit(name: str, revision: str | None, files: Sequence[str]) -> str | None:
    """The commit that `revision` points to now. None if the hub does not answer quickly.

    It asks for the first of `files` that exists, because a mirror's listing may name a commit that it does not hold.
    """
    answers = queue.SimpleQueue[str | None]()
    # A timeout does not bound the look-up of the host's name, so a thread makes the request.
    threading.Thread(target=lambda: answers.put(_commit_of_first_file(name, revision, files)), daemon=True).start()
    try:
        return answers.get(timeout=_TIMEOUT)
    except queue.Empty:
        return None


def _commit_of_first_file(name: str, revision: str | None, files: Sequence[str]) -> str | None:
    with contextlib.suppress(Exception):  # whatever is wrong with the hub, the cached copy is still good
        for file in files:
            with contextlib.suppress(errors.RemoteEntryNotFoundError):
                url = huggingface_hub.hf_hub_url(name, file, revision=revision)
                return huggingface_hub.get_hf_file_metadata(url, timeout=_TIMEOUT).commit_hash
    return None


def cached_snapshot(name: str, revision: str | None, needed: Sequence[str] = ()) -> Path | None:
    """The folder of an earlier download. None if there is none, or it is known to lack a `needed` file pattern."""
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, local_files_only=True, allow_patterns=list(needed)
        )
    except (errors.LocalEntryNotFoundError, ValueError):
        return None
    return Path(folder)


def bundle_in(name: str, revision: str | None) -> str | None:
    """The file of a repository's one bundle. None if the repository is a checkpoint or a LoRA, or has no bundle."""
    files = _cached_files(name, revision)
    timeout = _TIMEOUT if len(_bundles(files)) == 1 or _has_weights(files) else None
    try:
        with explaining(name, revision, lacking=_NO_SUCH_FILE):
            listing = huggingface_hub.model_info(name, revision=revision, timeout=timeout)
        files = [sibling.rfilename for sibling in listing.siblings or ()]
    except Error as error:
        if len(_bundles(files)) != 1:
            raise
        _LOGGER.warning("%s Meanwhile its %s is used, which was fetched earlier.", error, *_bundles(files))
    bundles = _bundles(files)
    if len(bundles) > 1:
        listed = "".join(f"\n  {name}/{file}" for file in bundles)
        raise OptionError(f"{name} holds {len(bundles)} bundles. Name one of them:{listed}", option="model")
    return next(iter(bundles), None)


def download_bundle(name: str, file: str, revision: str | None) -> Path:
    """Downloads a bundle at the hub's current commit. If that fails, an earlier download is used."""
    folder = cached_snapshot(name, revision)
    if folder and (folder / file).is_file():
        commit = current_commit(name, revision, [file])
        if commit in (None, folder.name):
            return folder / file
        try:  # by commit first, because the hub's client updates its cached branch before it has the file
            with explaining(name, commit, lacking=_NO_SUCH_FILE):
                huggingface_hub.hf_hub_download(name, file, revision=commit)
        except Error as error:
            _LOGGER.warning("%s has changed, but the %s that was fetched earlier is used. %s", name, file, error)
            return folder / file
    try:
        with explaining(name, revision, lacking=_NO_SUCH_FILE):
            return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))
    except Error as error:
        path = Path(name, file)
        raise BundleError(f"The bundle {path} does not exist here, and cannot be fetched. {error}", path=path) from None


def _bundles(files: Sequence[str]) -> list[str]:
    return [] if _has_weights(files) else sorted(file for file in files if file.endswith(_SUFFIX))


def _has_weights(files: Sequence[str]) -> bool:
    return any(file.endswith(".safetensors") and "/" not in file for file in files)


def _cached_files(name: str, revision: str | None) -> list[str]:
    folder = cached_snapshot(name, revision)
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*")] if folder else []


@contextlib.contextmanager
def explaining(name: str, revision: str | None, *, lacking: str) -> Iterator[None]:
    """Turns any failure of the hub's client into an `Error` that gives the real cause.

    If the repository exists but the file does not, the message is "NAME on the hub has " and then `lacking`.
    """
    try:
        yield
    except Exception as error:  # the hub's client, its HTTP library and the disk each raise their own kinds
        raise Error(_explanation(error, name, revision, lacking)) from None


def _explanation(error: BaseException, name: str, revision: str | None, lacking: str) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:  # "not cached" hides the real failure
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    has_token = huggingface_hub.get_token() is not None
    absent = f"There is no file or folder {name}"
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
