"""Open a saved PyTorch model, and refuse what is not one."""

from __future__ import annotations

import importlib
import io
import os
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from bridge.frontend import IMPORTING
from bridge.peers import choose_working_engine
from bridge.relay_ops.errors import InputError, UnsupportedModelError

_HOW_TO_SAVE = (
    "Save the whole quantized model with "
    'torch.export.save(bridge.export_quantized(model, inputs), "model.pt2"), '
    'or as TorchScript with torch.jit.trace(model, inputs).save("model.pt")'
)
_FORMATS = {"pytorch": None, "torchscript": "torchscript", "pt2": "pt2"}
_TORCHAO_MARKS = (b'"torch.ops.torchao.', b"ctorchao.")
"""How a saved program names one of torchao's ops, and how a pickle names one of its classes."""


def load_model(path: str | os.PathLike[str], model_format: str | None = None) -> Any:
    """A TorchScript module or an ExportedProgram, whichever the file holds. Either is code, and is trusted.

    `model_format` "torchscript" or "pt2" insists on one; "pytorch" takes both.
    """
    name = os.fspath(path)
    if model_format is not None and model_format not in _FORMATS:
        raise InputError(f"{model_format!r} is not a PyTorch format; choose from {', '.join(_FORMATS)}")
    try:
        with open(name, "rb") as file:
            content = file.read()
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error
    found = _format_of(name, content)
    if _FORMATS[model_format or "pytorch"] not in (None, found):
        raise UnsupportedModelError(f"{name} is a {found} file, not {model_format}; leave the format out")
    if any(mark in content for mark in _TORCHAO_MARKS):
        _import_torchao(name)
    try:
        with IMPORTING, warnings.catch_warnings(action="ignore"):
            return torch.export.load(io.BytesIO(content)) if found == "pt2" else _load_script(content)
    except Exception as error:  # The loaders raise whatever a damaged or foreign file leads them to.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UnsupportedModelError(
            f"PyTorch {torch.__version__} cannot load {name} ({cause}); save it again with this version"
        ) from error


def _import_torchao(name: str) -> None:
    """PyTorch's loader knows only the ops that are defined already."""
    try:
        importlib.import_module("torchao.quantization")
    except ImportError as error:
        raise UnsupportedModelError(
            f"{name} holds torchao's tensors or ops, and torchao cannot be imported ({error}); pip install torchao, "
            "or save the result of bridge.export_quantized, which needs none"
        ) from error


def _format_of(name: str, content: bytes) -> str:
    """Looks only at names and checksums: nothing is unpickled."""
    members: set[str] = set()
    if content.startswith(b"PK"):
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                members = {member.partition("/")[2] for member in archive.namelist()}
                has_checksums = any(entry.CRC for entry in archive.infolist())
                # In a truncated file, an archive stored inside it can pass for the whole.
                is_whole = any(entry.header_offset == 0 for entry in archive.infolist())
                if not is_whole or (has_checksums and archive.testzip() is not None):
                    raise zipfile.BadZipFile
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError):
            raise UnsupportedModelError(f"{name} is truncated or damaged; copy or save it again") from None
    if "archive_format" in members:
        return "pt2"
    if "constants.pkl" in members:
        return "torchscript"
    if "data.pkl" in members or content.startswith(b"\x80"):
        raise UnsupportedModelError(
            f"{name} was written by torch.save, so it holds a state_dict or a pickled module, and "
            f"neither can be compiled without the model's Python code. {_HOW_TO_SAVE}"
        )
    what = "is not a PyTorch model" if content else "is empty"
    raise UnsupportedModelError(f"{name} {what}. {_HOW_TO_SAVE}")


def _load_script(content: bytes) -> nn.Module:
    from torch.jit._serialization import load  # Newer versions have no torch.jit.load.

    choose_working_engine()
    # PyTorch warns once that quantized tensors are deprecated. From the loader, no filter would catch it.
    torch.quantize_per_tensor(torch.zeros(1), 1.0, 0, torch.quint8)
    try:
        return load(io.BytesIO(content), "cpu", _restore_shapes=True)
    except RuntimeError:  # The stored inputs need not fit, as after freezing.
        return load(io.BytesIO(content), "cpu")


def as_module(model: Any) -> nn.Module:
    if isinstance(model, str | os.PathLike):
        model = load_model(model)
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if isinstance(model, nn.Module):
        return getattr(model, "_orig_mod", model)  # Unwrap torch.compile.
    if isinstance(model, Mapping):
        raise UnsupportedModelError(
            "this is a state_dict, which holds weights and no code; build the quantized model, call its "
            "load_state_dict, and pass the model"
        )
    raise UnsupportedModelError(
        f"the model is a {type(model).__name__}; give an nn.Module, an ExportedProgram or the path of one"
    )
