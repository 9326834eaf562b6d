"""A checkpoint's files: a folder, or one commit of a hub repository that is downloaded as it is read."""

import errno
import json
import logging
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from ..errors import StartupError

log = logging.getLogger(__name__)

_HUB_TIMEOUT_SECONDS = 10
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Files:
    source: str
    folder: Path  # for a repository, its snapshot in the hub's cache, which is named after the commit
    listed: frozenset[str] = frozenset()  # a commit's files, whether or not they are in the folder yet
    online: bool = False  # whether they can be downloaded
    remedy: str = "Download or copy the model again."  # for a file that is missing
    stale_ref: Path | None = None  # the cache's record of the revision, while that names an older commit

    @classmethod
    def open(cls, source: str, revision: str | None, signs: Sequence[str] = ("config.json",)) -> "Files":
        """A repository must have one of the files in `signs`."""
        path = Path(os.path.expanduser(source))  # noqa: PTH111 - which raises for ~nobody
        if path.is_dir():
            if revision:
                raise StartupError(
                    f"--revision chooses a commit on the hub, and {source} is a folder. Leave it out to "
                    "serve the folder as it is, or give the model's hub name."
                )
            return cls(source, path)
        if path.exists():
            raise StartupError(
                f"{source} is a file. Give the folder that holds config.json and the weights, "
                "as safetensors or pytorch_model.bin."
            )
        return _open_repository(source, revision, signs)

    def has(self, name: str) -> bool:
        return name in self.listed or (self.folder / name).is_file()

    def matching(self, *patterns: str) -> set[str]:
        """The names that fit any of these globs."""
        names = {path.relative_to(self.folder).as_posix() for p in patterns for path in self.folder.glob(p)}
        names.update(name for name in self.listed if any(Path("/", name).match(f"/{p}") for p in patterns))
        return set(filter(self.has, names))

    def path(self, name: str) -> Path:
        """Downloads the file if need be."""
        path = self.folder / name
        if not path.is_file():
            if not (self.online and name in self.listed):
                raise StartupError(f"{name} is missing from {self.folder}. {self.remedy}")
            path = _download(self.source, name, self.folder.name, has_older=self.stale_ref is not None)
        try:
            with path.open("rb") as file:
                start = file.read(len(_LFS_POINTER))
        except OSError as error:
            raise StartupError(f"Cannot read {path}: {error.strerror}.") from error
        if start == _LFS_POINTER:
            raise StartupError(
                f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` in its folder."
            )
        return path

    def mark_whole(self) -> None:
        """All that is needed has been read, so a start without the hub may take this commit from now on."""
        if self.stale_ref is not None:
            _save(self.stale_ref, self.folder.name)

    def text(self, name: str) -> str:
        """Without the byte order mark and the line endings that editors on Windows add."""
        path = self.path(name)
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeError as error:
            raise StartupError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error

    def json(self, name: str) -> dict[str, Any]:
        path = self.path(name)
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise StartupError(f"{path} is not valid JSON: {error}.") from error
        if not isinstance(content, dict):
            raise StartupError(f"{path} must hold a JSON object.")
        return content

    def optional_json(self, name: str) -> dict[str, Any]:
        return self.json(name) if self.has(name) else {}


def _open_repository(name: str, revision: str | None, signs: Sequence[str]) -> Files:
    try:
        info = hub.HfApi().model_info(name, revision=revision, timeout=_HUB_TIMEOUT_SECONDS)
    except hub_errors.HFValidationError as error:
        raise StartupError(
            f"There is no folder {name}, and it is not a hub name such as org/model."
        ) from error
    except Exception as error:  # the HTTP library, and so its errors, differ between versions of the client
        cached = (hub.try_to_load_from_cache(name, sign, revision=revision) for sign in signs)
        folder = next((Path(path).parent for path in cached if isinstance(path, str)), None)
        if folder is None:
            raise StartupError(_explain(error, name, revision)) from error
        log.warning("Using the cached copy of %s: the hub did not offer it (%s)", name, type(error).__name__)
        remedy = "The hub did not answer with the rest: check the network, HF_HUB_OFFLINE and HF_TOKEN."
        listed: list[str] = []
        with suppress(OSError, ValueError):  # Another program may have filled the cache.
            listed = json.loads(_listing(folder).read_bytes())
        return Files(name, folder, frozenset(listed), remedy=remedy)
    names = [file.rfilename for file in info.siblings or ()]
    sign = next((sign for sign in signs if sign in names), None)
    if sign is None:
        raise StartupError(f"{name} has no {signs[0]}. Choose a repository in the transformers format.")
    cache = Path(hub.constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
    _remove_partial_files(cache)
    # Asking by the revision's name records its commit at once, for a later start without the hub. That must
    # wait if the record names an older commit, which may be the only whole one.
    ref = cache / "refs" / (revision or "main")
    has_older = ref.is_file() and ref.read_text() != info.sha
    folder = _download(name, sign, info.sha if has_older else revision, has_older).parent
    _save(_listing(folder), json.dumps(names))
    return Files(name, folder, frozenset(names), online=True, stale_ref=ref if has_older else None)


def _remove_partial_files(cache: Path) -> None:
    """Each download that is killed leaves one, which the hub's client neither resumes nor deletes."""
    for partial in cache.glob("blobs/*.*.incomplete"):
        lock = cache.parent / ".locks" / cache.name / f"{partial.name.partition('.')[0]}.lock"
        with suppress(OSError), WeakFileLock(lock, timeout=0.1):  # A download that is under way holds it.
            partial.unlink()


def _save(path: Path, text: str) -> None:
    """Whole or not at all: the disk may be full, or the cache read-only."""
    with suppress(OSError), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        Path(scratch, "new").write_text(text)
        Path(scratch, "new").replace(path)


def _listing(snapshot: Path) -> Path:
    """Where a commit's list of files is kept, so that a download that stopped never passes for a whole."""
    return snapshot.parent.parent / f"slotline-{snapshot.name}.json"


def _download(name: str, file: str, revision: str | None, has_older: bool) -> Path:
    try:
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except Exception as error:
        older = " With HF_HUB_OFFLINE=1, the older commit in the cache is served." if has_older else ""
        raise StartupError(f"Cannot download {file}. {_explain(error, name, revision)}{older}") from error


def _explain(error: Exception, name: str, revision: str | None) -> str:
    log_in = "run `hf auth login` or set HF_TOKEN"
    if isinstance(error, hub_errors.GatedRepoError):
        return f"{name} is gated. Ask for access at {hub.constants.ENDPOINT}/{name}, then {log_in}."
    if isinstance(error, hub_errors.RepositoryNotFoundError):
        return f"{name} is not a folder or a hub model. Check the spelling; if it is private, {log_in}."
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r}. Give --revision a branch, a tag or a commit."
    if isinstance(error, hub_errors.HfHubHTTPError):
        return (
            f"The hub answered HTTP {error.response.status_code} for {name}, and there is no cached copy. "
            "Check the name and HF_TOKEN, or try again later."
        )
    is_local = isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError)
    if is_local or os.strerror(errno.ENOSPC) in str(error):  # Xet's downloader gives only the words.
        return f"The hub's cache cannot be written: {error}. Make room, or set HF_HOME to another folder."
    return (
        f"The hub is unreachable ({error}), and there is no cached copy of {name}. "
        "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or give a local folder."
    )
