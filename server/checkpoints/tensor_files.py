"""Reads single tensors out of safetensors or PyTorch files, with one file open at a time."""

import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from ..errors import StartupError
from .files import Files

_FORMATS = ("model.safetensors", "pytorch_model.bin")  # in order of preference


class TensorFiles:
    def __init__(self, files: Files) -> None:
        self._open_path: Path | None = None
        self._read: Callable[[str], Tensor] | None = None
        self.paths: dict[str, Path] = {}  # each tensor's file
        for path in [files.path(name) for name in _shard_names(files)]:
            self.paths |= dict.fromkeys(self._open(path), path)

    def read(self, name: str) -> Tensor:
        """The result may map the file, so copy it."""
        if self.paths[name] != self._open_path:
            self._open(self.paths[name])
        assert self._read is not None
        return self._read(name)

    def _open(self, path: Path) -> list[str]:
        self._read = None  # let go of the last shard before taking the next
        try:
            if path.suffix == ".safetensors":
                file = safe_open(path, "pt")
                names, self._read = file.keys(), file.get_tensor
            else:
                # Files from before PyTorch 1.6 are not zip archives, and cannot be mapped.
                tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
                names, self._read = list(tensors.keys()), tensors.__getitem__
        except pickle.UnpicklingError as error:
            raise StartupError(
                f"{path} is damaged, or holds objects other than tensors, which could run code. "
                "Download it again, or convert it to safetensors."
            ) from error
        except Exception as error:  # a file that was cut short fails in many ways
            raise StartupError(
                f"{path} is damaged or incomplete ({error}). Delete it and download or copy it again."
            ) from error
        self._open_path = path
        return list(names)


def _shard_names(files: Files) -> list[str]:
    for name in _FORMATS:
        if files.has(name):
            return [name]
        if files.has(index := f"{name}.index.json"):
            shards = files.json(index).get("weight_map")
            if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
                raise StartupError(f"{index} in {files.folder} has no weight_map from tensors to files.")
            return sorted(set(shards.values()))
    raise StartupError(
        f"{files.folder} has no weights: looked for {' and '.join(_FORMATS)}, whole or with an index. "
        f"{files.remedy} A benchmark can do without, with --random-weights."
    )
