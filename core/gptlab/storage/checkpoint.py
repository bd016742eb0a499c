"""Saving and loading weights and checkpoints, as safetensors with JSON. Nothing is pickled."""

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
    """Return the model's tensors by name, without copying. A tied one appears only once."""
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        unique.setdefault(id(tensor), (name, tensor.detach()))
    return dict(unique.values())


def _on_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors as contiguous CPU tensors, which safetensors requires."""
    return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Atomically write tensors and their metadata to a safetensors file."""
    with atomic_write(path) as temporary:
        try:
            safetensors.torch.save_file(_on_cpu(tensors), temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error


def _save(path: Path, tensors: Mapping[str, Tensor], **record: Any) -> None:
    """Write a safetensors file, with `record`, the format version and a checksum as metadata."""
    stored, record = _on_cpu(tensors), {"format_version": FORMAT_VERSION} | record
    record["checksum"] = _checksum(record, stored)
    # One key, because safetensors writes several in no fixed order.
    write_tensors(path, stored, {"gptlab": json.dumps(record)})


def _checksum(record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> int:
    """Return a CRC-32 of the metadata in `record` and of the tensors' bytes."""
    # safetensors notices a file that is cut short, but not one with a stretch of zeros.
    total = zlib.crc32(json.dumps(record).encode())
    for name in sorted(tensors):
        # Not flatten(), which leaves a tensor of one element any stride.
        values = tensors[name].as_strided([tensors[name].numel()], [1])
        total = zlib.crc32(values.view(torch.uint8).numpy().data, total)
    return total


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """Open a safetensors file for reading, and turn any failure into an error that names it."""
    with defer_signals(), read_errors(path):  # or a Ctrl-C could come out as a damaged file
        try:
            with safetensors.safe_open(path, "pt") as file:
                yield file
        except safetensors.SafetensorError as error:
            raise ValueError(str(error)) from error


def _load(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Read the metadata and tensors of a file that gptlab saved, and verify its checksum."""
    with open_tensors(path) as file:
        record: dict[str, Any] = json.loads(file.metadata()["gptlab"])
        check_version(path, record["format_version"])
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no dict)
        expected = record.pop("checksum", None)
        if expected is not None and expected != _checksum(record, tensors):
            raise ValueError("its checksum does not match")
    return migrate_tensor_metadata(record), tensors


def _without_optimizer_state(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a checkpoint's tensors that are the model's weights."""
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(_OPTIMIZER)}


def save_weights(path: Path, model: nn.Module, step: int) -> None:
    """Write the model's weights, and the step that they are from, to a safetensors file."""
    _save(path, weights_of(model), step=step)


def read_weights(path: Path) -> dict[str, Tensor]:
    """Return the model's weights from a weights file or a checkpoint."""
    return _without_optimizer_state(_load(path)[1])


def read_step(path: Path) -> int:
    """Return the step that the weights in a weights file or a checkpoint are from."""
    with open_tensors(path) as file:
        record = json.loads(file.metadata()["gptlab"])
        return int(record.get("progress", record)["step"])


def mismatches(model: nn.Module, weights: Mapping[str, Tensor]) -> list[str]:
    """Return the names of tensors that `model` or `weights` lacks, or whose shapes differ."""
    wanted = {name: tensor.shape for name, tensor in weights_of(model).items()}
    found = {name: tensor.shape for name, tensor in weights.items()}
    return [name for name in wanted | found if wanted.get(name) != found.get(name)]


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    """Copy `weights` into `model`. If they do not fit, raise an error that names `source`."""
    if wrong := mismatches(model, weights):
        raise GptlabError(
            f"{source} does not fit the model that its config describes: {short_list(wrong)}. "
            "If a plugin has changed since, use the version that trained it."
        )
    for name, tensor in weights_of(model).items():
        tensor.copy_(weights[name])


def save_checkpoint(path: Path, trainer: Trainer, progress: Progress) -> None:
    """Write the weights, the optimizer's state and the loop's `progress` to one file.

    One file is replaced whole or not at all. If the optimizer has separate weights for evaluation,
    as schedule-free ones do, those are stored as the model's.
    """
    tensors = weights_of(trainer.model)

    def store_tensor(value: Any) -> Any:
        """Add a tensor to the file, and return the reference that stands for it in the JSON."""
        if not isinstance(value, Tensor):
            raise GptlabError(
                f"An optimizer's state holds {value!r}; it may hold tensors and JSON."
            )
        if value.numel() and value.untyped_storage().data_ptr() in weight_pointers:
            raise GptlabError("An optimizer's state holds a weight itself. Store its clone().")
        name = f"{_OPTIMIZER}{len(tensors)}"
        tensors[name] = value.detach()
        return {"tensor": name}

    with trainer.modes.evaluating():
        stored = trainer.optimizer.state_dict()
        weight_pointers = {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}
        groups = [
            {
                key: copy.deepcopy(value)
                for key, value in group.items()
                if key != "params" and _is_storable(value, weight_pointers)
            }
            for group in stored.get("param_groups", ())
        ]
        parts = {
            "optimizer": stored["state"],
            "groups": groups,
            "trained": trainer.modes.training_weights,
        }
        record = {key: json.dumps(part, default=store_tensor) for key, part in parts.items()}
        _save(path, tensors, **record, scaler=trainer.scaler.state_dict(), progress=vars(progress))


def _is_storable(value: Any, weight_pointers: set[int]) -> bool:
    """Return whether a value in an optimizer's parameter group can be saved in a checkpoint.

    Functions and the model's own weights are not saved: building the optimizer restores them.
    """
    if type(value) in (list, tuple):
        return all(_is_storable(item, weight_pointers) for item in value)
    if type(value) is dict:
        return all(
            isinstance(key, str) and _is_storable(item, weight_pointers)
            for key, item in value.items()
        )
    if isinstance(value, Tensor):
        return value.is_leaf and value.untyped_storage().data_ptr() not in weight_pointers
    return value is None or type(value) in (bool, int, float, str)


def load_checkpoint(path: Path, trainer: Trainer) -> Progress:
    """Restore the trainer's weights and optimizer state, and return the loop's progress."""
    try:
        record, tensors = _load(path)
    except DamagedError as error:
        raise GptlabError(
            f"{error}\nPut back a copy, or delete it and the run will start again from its first "
            "step."
        ) from error

    def resolve_reference(entry: dict[str, Any]) -> Any:
        """Replace a JSON object that refers to a stored tensor with that tensor."""
        return tensors[entry["tensor"]].clone() if set(entry) == {"tensor"} else entry

    with read_errors(path):
        state, groups, trained = (
            json.loads(record[key], object_hook=resolve_reference)
            for key in ("optimizer", "groups", "trained")
        )
        with trainer.modes.evaluating() if trained else nullcontext():
            load_weights(trainer.model, _without_optimizer_state(tensors), path)
            restored = trainer.optimizer.state_dict()
            restored["state"] = {int(index): values for index, values in state.items()}
            for group, stored in zip(restored.get("param_groups", ()), groups, strict=False):
                group.update(
                    {key: _convert_like(group.get(key), value) for key, value in stored.items()}
                )
            trainer.optimizer.load_state_dict(restored)
            _check_state_shapes(trainer.optimizer)
            for tensor, values in zip(trainer.modes.training_weights, trained, strict=False):
                tensor.copy_(values)
        if record["scaler"]:
            trainer.scaler.load_state_dict(record["scaler"])
        progress = Progress(**record["progress"])
        trainer.model.set_step(progress.step, trainer.steps)
        return progress


def _convert_like(built: Any, stored: Any) -> Any:
    """Convert a `stored` value to a tuple, or move it to a device, to match `built`."""
    if isinstance(built, Tensor) and isinstance(stored, Tensor):
        return stored.to(built.device)
    return tuple(stored) if isinstance(built, tuple) and isinstance(stored, list) else stored


def _check_state_shapes(optimizer: torch.optim.Optimizer) -> None:
    """Raise if a restored Adam moment does not have the shape of its parameter."""
    # Fused kernels trust these shapes, and would write past a moment that is too small.
    for parameter, state in optimizer.state.items():
        for name in {"exp_avg", "exp_avg_sq"} & set(state):
            if state[name].shape != parameter.shape:
                raise ValueError(f"{name} has the wrong shape")
