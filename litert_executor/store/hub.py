"""Bundles, GGUF files and commits on the Hugging Face hub, or in its cache. This module is slow to import."""

import contextlib
import logging
import queue
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from litert_executor.errors import BundleError, Error, OptionError, first_line
from litert_executor.store import gguf_names, storage

_LOGGER = logging.getLogger(__name__)
_LOG_IN = "run `hf auth login`, or set HF_TOKEN"
_SUFFIX = ".litertlm"
_NO_SUCH_FILE = "no such file. Give the repository's name alone to see its bundles or GGUF files."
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
    timeout = _TIMEOUT if len(_bundles(files)) == 1 or gguf_names.has_safetensors(files) else None
    try:
        files = _listed_files(name, revision, timeout)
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
    try:
        return _download(name, [file], revision, falls_back=True) / file
    except Error as error:
        path = Path(name, file)
        raise BundleError(f"The bundle {path} does not exist here, and cannot be fetched. {error}", path=path) from None


def gguf_named(name: str, revision: str | None) -> tuple[str, str] | None:
    """The repository and the GGUF file that OWNER/NAME/FILE, OWNER/NAME:TYPE or OWNER/NAME stands for.

    None if it is the last, and that repository is a checkpoint, has no GGUF file, or cannot be listed.
    """
    named = gguf_names.HUB_FILE.fullmatch(name)
    if named:
        return named["repository"], named["file"]
    repository, _, ggml_type = name.partition(":")
    files = _cached_files(repository, revision)
    if not ggml_type and gguf_names.has_safetensors(files):
        return None
    has_gguf = any(file.endswith(gguf_names.SUFFIX) for file in files)
    try:
        files = _listed_files(repository, revision, _TIMEOUT if has_gguf else None)
    except Error:
        if ggml_type and not has_gguf:
            raise
    file = gguf_names.model_among(files, repository, ggml_type)
    if ggml_type and not file:
        raise OptionError(f"{repository} holds no GGUF model. Leave out :{ggml_type}.", option="model")
    return (repository, file) if file else None


def download_gguf(name: str, file: str, revision: str | None) -> tuple[Path, str]:
    """Downloads all parts of a GGUF file. Returns its path, and the commit."""
    folder = _download(name, gguf_names.parts_of(file), revision, falls_back=False)  # `load` has its earlier conversion
    return folder / file, folder.name


def _download(name: str, files: Sequence[str], revision: str | None, *, falls_back: bool) -> Path:
    """Downloads files at the hub's current commit, and returns its folder.

    An earlier download is used if the hub does not answer or, with `falls_back`, if its new commit cannot be fetched.
    """
    folder = cached_snapshot(name, revision)
    if folder and all((folder / file).is_file() for file in files):
        commit = current_commit(name, revision, files[:1])
        if commit in (None, folder.name):
            return folder
        try:  # by commit first, because the hub's client updates its cached branch before it has the file
            _download_from_one_commit(name, files, commit)
        except Error as error:
            if not falls_back:
                raise
            _LOGGER.warning("%s has changed, but the %s that was fetched earlier is used. %s", name, files[0], error)
            return folder
    return _download_from_one_commit(name, files, revision)


def _download_from_one_commit(name: str, files: Sequence[str], revision: str | None) -> Path:
    with explaining(name, revision, lacking=_NO_SUCH_FILE):
        first = Path(huggingface_hub.hf_hub_download(name, files[0], revision=revision))
        folder = first.parents[files[0].count("/")]
        for file in files[1:]:
            huggingface_hub.hf_hub_download(name, file, revision=folder.name)
    return folder


def _listed_files(name: str, revision: str | None, timeout: float | None) -> list[str]:
    with explaining(name, revision, lacking=_NO_SUCH_FILE):
        listing = huggingface_hub.model_info(name, revision=revision, timeout=timeout)
    return [sibling.rfilename for sibling in listing.siblings or ()]


def _bundles(files: Sequence[str]) -> list[str]:
    return [] if gguf_names.has_safetensors(files) else sorted(file for file in files if file.endswith(_SUFFIX))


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
