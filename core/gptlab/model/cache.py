"""What attention remembers of earlier tokens while generating."""

from torch import Tensor, nn


class Cache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self._buffers: dict[nn.Module, list[Tensor]] = {}

    def extend(self, owner: nn.Module, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Append `tensors`, whose second-to-last axis is time, and return them with their past."""
        if owner not in self._buffers:
            self._buffers[owner] = [
                new.new_empty(*new.shape[:-2], self.capacity, new.shape[-1]) for new in tensors
            ]
        end = self.length + tensors[0].shape[-2]
        for buffer, new in zip(self._buffers[owner], tensors, strict=True):
            buffer[..., self.length : end, :] = new
        return tuple(buffer[..., :end, :] for buffer in self._buffers[owner])

    @property
    def bytes_per_position(self) -> int:
        held = sum(buffer.nbytes for buffers in self._buffers.values() for buffer in buffers)
        return held // self.capacity
