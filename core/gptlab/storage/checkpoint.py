"""Weights and updater state, as safetensors with JSON beside the tensors. Nothing is pickled."""

import copy
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from gptlab.storage.migrations import migrate_tensor_metadata
from gptlab.support.errors import DamagedError, GptlabError, short_list
from gptlab.support.files import FORMAT_VERSION, atomic_write, check_version, read_errors
from gptlab.training.progress import Progress
from gptlab.training.signals import defer_signals
from gptlab.training.step import Trainer

_OPTIMIZER = "optimizer/"


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's live tensors. One that is tied stands once, under its first name."""
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        unique.setdefault(id(tensor), (name, tensor.detach()))
    return dict(unique.values())


def _storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    with atomic_write(path) as partial:
        try:
            safetensors.torch.save_file(_storable(tensors), partial, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error


def _save(path: Path, tensors: Mapping[str, Tensor], **record: Any) -> None:
    stored, record = _storable(tensors), {"format_version": FORMAT_VERSION} | record
    record["checksum"] = _checksum(record, stored)
    # One key, because safetensors writes several in no fixed order.
    write_tensors(path, stored, {"gptlab": json.dumps(record)})


def _checksum(record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> int:
    """safetensors notices a file that is cut short, but not one with a stretch of zeros."""
    total = zlib.crc32(json.dumps(record).encode())
    for name in sorted(tensors):
        # Not flatten(), which leaves a tensor of one element any stride.
        values = tensors[name].as_strided([tensors[name].numel()], [1])
        total = zlib.crc32(values.view(torch.uint8).numpy().data, total)
    return total


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    with defer_signals(), read_errors(path):  # or a Ctrl-C could come out as a damaged file
        try:
            with safetensors.safe_open(path, "pt") as file:
                yield file
        except safetensors.SafetensorError as error:
            raise ValueError(str(error)) from error


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with open_tensors(path) as file:
        record: dict[str, Any] = json.loads(file.metadata()["gptlab"])
        check_version(path, record["format_version"])
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no dict)
        expected = record.pop("checksum", None)
        if expected is not None and expected != _checksum(record, tensors):
            raise ValueError("its checksum does not match")
    return migrate_tensor_metadata(record), tensors


def _weights_among(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(_OPTIMIZER)}


def save_weights(path: Path, model: nn.Module, step: int) -> None:
    _save(path, weights_of(model), step=step)


def read_weights(path: Path) -> dict[str, Tensor]:
    """From a weights file or a checkpoint."""
    return _weights_among(_read(path)[1])


def mismatches(model: nn.Module, weights: Mapping[str, Tensor]) -> list[str]:
    wanted = {name: tensor.shape for name, tensor in weights_of(model).items()}
    found = {name: tensor.shape for name, tensor in weights.items()}
    return [name for name in wanted | found if wanted.get(name) != found.get(name)]


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    if wrong := mismatches(model, weights):
        raise GptlabError(
            f"{source} does not fit the model that its config describes: {short_list(wrong)}. "
            "If a plugin has changed since, use the version that trained it."
        )
    for name, tensor in weights_of(model).items():
        tensor.copy_(weights[name])


def save_checkpoint(path: Path, trainer: Trainer, progress: Progress) -> None:
    """One file, so that it is replaced whole or not at all. Its weights are those for scoring."""
    tensors = weights_of(trainer.model)

    def set_aside(value: Any) -> Any:
        if not isinstance(value, Tensor):
            raise GptlabError(
                f"An optimizer's state holds {value!r}; it may hold tensors and JSON."
            )
        name = f"{_OPTIMIZER}{len(tensors)}"
        tensors[name] = value.detach()
        return {"tensor": name}

    with trainer.modes.evaluating():
        stored = trainer.optimizer.state_dict()
        own = {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}
        groups = [
            {k: copy.deepcopy(v) for k, v in group.items() if k != "params" and _is_data(v, own)}
            for group in stored.get("param_groups", ())
        ]
        parts = {"optimizer": stored["state"], "groups": groups, "trained": trainer.modes.set_aside}
        record = {key: json.dumps(part, default=set_aside) for key, part in parts.items()}
        _save(path, tensors, **record, scaler=trainer.scaler.state_dict(), progress=vars(progress))


def _is_data(value: Any, weights: set[int]) -> bool:
    """Anything else in a group, such as a function or a weight, its builder puts there again."""
    if type(value) in (list, tuple):
        return all(_is_data(item, weights) for item in value)
    if type(value) is dict:
        return all(isinstance(key, str) and _is_data(item, weights) for key, item in value.items())
    if isinstance(value, Tensor):
        return value.is_leaf and value.untyped_storage().data_ptr() not in weights
    return value is None or type(value) in (bool, int, float, str)


def load_checkpoint(path: Path, trainer: Trainer) -> Progress:
    """Restore the updater, and return the loop's progress."""
    try:
        record, tensors = _read(path)
    except DamagedError as error:
        raise GptlabError(
            f"{error}\nPut back a copy, or delete it and the run will start again from its first "
            "step."
        ) from error

    def fetch(entry: dict[str, Any]) -> Any:
        return tensors[entry["tensor"]].clone() if set(entry) == {"tensor"} else entry

    with read_errors(path):
        state, groups, trained = (
            json.loads(record[key], object_hook=fetch) for key in ("optimizer", "groups", "trained")
        )
        with trainer.modes.evaluating() if trained else nullcontext():
            load_weights(trainer.model, _weights_among(tensors), path)
            restored = trainer.optimizer.state_dict()
            restored["state"] = {int(index): own for index, own in state.items()}
            for group, stored in zip(restored.get("param_groups", ()), groups, strict=False):
                group.update({key: _like(group.get(key), value) for key, value in stored.items()})
            trainer.optimizer.load_state_dict(restored)
            _check_state_shapes(trainer.optimizer)
            for own, values in zip(trainer.modes.set_aside, trained, strict=False):
                own.copy_(values)
        if record["scaler"]:
            trainer.scaler.load_state_dict(record["scaler"])
        return Progress(**record["progress"])


def _like(built: Any, stored: Any) -> Any:
    """JSON has no tuples, and a tensor is read onto the CPU."""
    if isinstance(built, Tensor) and isinstance(stored, Tensor):
        return stored.to(built.device)
    return tuple(stored) if isinstance(built, tuple) and isinstance(stored, list) else stored


def _check_state_shapes(optimizer: torch.optim.Optimizer) -> None:
    """Fused kernels trust these shapes, and would write past a moment that is too small."""
    for parameter, state in optimizer.state.items():
        for name in {"exp_avg", "exp_avg_sq"} & set(state):
            if state[name].shape != parameter.shape:
                raise ValueError(f"{name} has the wrong shape")
