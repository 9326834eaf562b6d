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
        names, index = _shard_names(files)
        for name, path in [(name, files.path(name)) for name in names]:
            for tensor in self._open(path):
                if (
                    tensor not in self.paths or index.get(tensor) == name
                ):  # Of two copies, the index names one.
                    self.paths[tensor] = path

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


def _shard_names(files: Files) -> tuple[list[str], dict[str, str]]:
    """The files of the weights, and each tensor's file where an index says."""
    for whole in _FORMATS:
        index = _index(files, f"{whole}.index.json")
        shards = sorted(set(index.values()))
        # Saving in one form leaves the other form's file behind. An index without its shards is harmless.
        if files.has(whole) and whole not in shards and any(map(files.has, shards)):
            raise StartupError(
                f"{files.folder} has both {whole} and {whole}.index.json with its shards, which may be from "
                "different saves. Serve a folder that has only the one that you want."
            )
        if files.has(whole) and whole not in shards:
            return [whole], {}
        if shards:
            return shards, index
    raise StartupError(
        f"{files.folder} has no weights: looked for {' and '.join(_FORMATS)}, whole or with an index. "
        f"{files.remedy} A benchmark can do without, with --random-weights."
    )


def _index(files: Files, name: str) -> dict[str, str]:
    if not files.has(name):
        return {}
    index = files.json(name).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(shard, str) for shard in index.values()):
        raise StartupError(f"{name} in {files.folder} has no weight_map from tensors to files.")
    return index
