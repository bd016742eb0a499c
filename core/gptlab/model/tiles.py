"""Running any head and loss at nearly the speed of the fused pair, on a CPU.

At a large vocabulary the work pulls two ways. The head's product x · weightᵀ is fast only for a
chunk of a hundred tokens or more. What follows it is fast only for a tile of a few, whose logits
stay in the processor's cache. So for each chunk:

1. The head runs on the chunk, and is stopped when it asks for that product.
2. The product is computed into one buffer.
3. The head and the loss run on each tile, and are given its part of the buffer as their product.
   The tile's gradient then takes the place of its logits.
4. Two more products turn the buffer into the gradients of x and the weight.

A `TorchFunctionMode` sees the calls, so a head or loss needs to know nothing of this. It also
computes any function of the weights alone just once, and uses the faster forms in fast_logits.py.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from gptlab.model.chunks import ChunkLoss, RunningMean, leaf_gradients
from gptlab.model.fast import add_weight_gradient
from gptlab.model.fast_logits import FastLogits
from gptlab.model.slots import Output

_MAX_UNTILED_VOCABULARY = 8192
_TILE_LOGITS = 2**20
_MATMULS = (torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
_LINEAR_EQUATION = re.compile(r"(\w|\.\.\.)(\w),(\w)\2->\1\3")


def uses_tiles(vocab_size: int, tokens: int) -> bool:
    """Return whether tiles are faster than plain chunks for the loss of so many tokens."""
    return vocab_size > _MAX_UNTILED_VOCABULARY and tokens > tile_size(vocab_size)


def tile_size(vocab_size: int) -> int:
    """Return the most tokens that the head and the loss get at once."""
    return max(2, _TILE_LOGITS // vocab_size)


def buffer_size(width: int) -> int:
    """Return the most tokens whose product is computed at once."""
    return min(max(128, 2 * width), 256)  # for a narrow model, more would dwarf its weights


def mean_over_tiles(
    chunk_loss: ChunkLoss,
    hidden: Tensor,
    targets: Tensor,
    constants: Iterable[Tensor],
    vocab_size: int,
) -> Output[Tensor]:
    """Average `chunk_loss` over the tokens. Raise if its head or loss cannot be run in tiles.

    `constants` are their parameters and buffers, which are the same for every token.
    """
    mean = RunningMean()
    calls = _TiledCalls(chunk_loss, constants, vocab_size, mean)
    # Two tokens first, or a head with no such product would make a whole chunk's logits.
    _, weight, _, dtype = calls.find_product(hidden[:2].detach(), targets[:2])
    needs_grad = weight.requires_grad and torch.is_grad_enabled()
    cast_weight, grad_weight = weight.detach().to(dtype), torch.empty(weight.shape)
    size = min(len(hidden), buffer_size(hidden.shape[1]))
    buffer = cast_weight.new_empty(size, vocab_size)

    def add_chunk(chunk: Tensor, targets: Tensor, is_first: bool) -> None:
        """Add one chunk's loss and gradients to the totals."""
        product = calls.find_product(chunk, targets)
        if not product.weight.is_set_to(weight):
            raise _NotTileableError("The head's weight differs from call to call.")
        x = product.x.detach().to(dtype)
        logits = torch.mm(x, cast_weight.T, out=buffer[: len(x)])
        for rows in _slices(len(x), tile_size(vocab_size)):
            add_tile(chunk[rows], targets[rows], product._replace(x=product.x[rows]), logits[rows])
        with torch.autocast("cpu", enabled=False):
            if product.x.requires_grad:
                mean.add_gradient(product.x, (logits @ cast_weight).to(product.x.dtype))
            if needs_grad:
                add_weight_gradient(grad_weight, logits, x, 1, is_first)

    def add_tile(tile: Tensor, targets: Tensor, product: _Product, logits: Tensor) -> None:
        """Add one tile's loss to the totals, and overwrite its `logits` with their gradient."""
        leaf = logits.new_zeros(()).expand_as(logits).requires_grad_()  # which takes no memory
        output = calls.run_tile(tile, targets, product, _WithValues.apply(leaf, logits))  # type: ignore[no-untyped-call]
        gradients, fraction = leaf_gradients(output.value), len(tile) / len(hidden)
        grad_logits = gradients.pop(leaf, leaf.detach())
        if any(gradient.numel() > _TILE_LOGITS for gradient in gradients.values()):
            raise _NotTileableError("Every tile would make the gradient of another large matrix.")
        mean.add(output, gradients, fraction)
        if torch.is_grad_enabled():
            torch.mul(grad_logits, fraction, out=logits)

    for rows in _slices(len(hidden), size):
        add_chunk(mean.detach(hidden[rows]), targets[rows], is_first=rows.start == 0)
    buffer = torch.empty(0)  # its memory is free for the copy of the weight's gradient
    if needs_grad:
        mean.add_gradient(weight, grad_weight)
    return mean.result()


def _slices(count: int, size: int) -> list[slice]:
    """Divide `count` rows into the fewest slices of at most `size`, as evenly as can be."""
    parts = -(-count // size)
    return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


class _NotTileableError(Exception):
    """The head or the loss does something that tiles would get wrong, or make slower."""


class _Product(NamedTuple):
    """A call that computes x · weightᵀ + bias in `dtype`, where weight is (vocabulary, width)."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype


class _FoundProduct(BaseException):
    """Stops a head at its product. It is no Exception, so that the head cannot catch it."""


class _WithValues(torch.autograd.Function):
    """The values of one tensor in the graph of another. Unlike a leaf, it may be edited."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _TiledCalls(TorchFunctionMode):
    """Runs a head and a loss, replacing those of their calls that would be slow on a tile."""

    def __init__(
        self, chunk_loss: ChunkLoss, constants: Iterable[Tensor], vocab_size: int, mean: RunningMean
    ) -> None:
        super().__init__()
        self._chunk_loss, self._vocab_size, self._mean = chunk_loss, vocab_size, mean
        self._has_grad = torch.is_grad_enabled()
        self._constants = set(constants)
        self._results: dict[tuple[Any, ...], Any] = {}
        """The results of calls on constants alone."""
        self._versions: dict[Tensor, int] = {}
        """For each tensor in those results, torch's count of its edits in place."""
        self._on_product: Callable[[_Product], Tensor] | None = None
        self._fast = FastLogits(vocab_size)

    def find_product(self, hidden: Tensor, targets: Tensor) -> _Product:
        """Run the head until it asks for its product, and return that call."""

        def stop(product: _Product) -> Tensor:
            raise _FoundProduct(product)

        try:
            self._run(hidden, targets, stop)
        except _FoundProduct as found:
            product: _Product = found.args[0]
        if len(product.x) != len(hidden):
            raise _NotTileableError("The product does not have one row for each token.")
        return product

    def run_tile(
        self, tile: Tensor, targets: Tensor, known: _Product, logits: Tensor
    ) -> Output[Tensor]:
        """Return a tile's loss, with `logits` as the result of the `known` product."""

        def answer(asked: _Product) -> Tensor:
            """Return the logits, if the tile asks for the product that its chunk did."""
            # A layer before the product may round otherwise for fewer tokens. Dropout differs more.
            rounding = (1e-5 if known.dtype == torch.float32 else 1e-2) * known.x.abs().max()
            is_same = (asked.x - known.x).abs().max() <= rounding
            if not (is_same and asked.weight.is_set_to(known.weight)):
                raise _NotTileableError("The head asks for another product when it runs again.")
            return logits if asked.bias is None else logits.add_(asked.bias)

        return self._run(tile, targets, answer)

    def _run(
        self, hidden: Tensor, targets: Tensor, on_product: Callable[[_Product], Tensor]
    ) -> Output[Tensor]:
        """Run the head and the loss under this mode, sending the first product to `on_product`."""
        self._on_product = on_product
        with self:
            output = self._chunk_loss(hidden, targets)
        self._fast = FastLogits(self._vocab_size)  # which frees this tile's logits
        if self._on_product is not None:
            raise _NotTileableError("The head has no product with a (vocabulary, width) matrix.")
        if any(tensor._version != version for tensor, version in self._versions.items()):
            raise _NotTileableError("A result that the tiles share was edited in place.")
        return output

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.is_grad_enabled() != self._has_grad:  # as inside an autograd.Function
            return func(*args, **kwargs)
        tensors = _tensors_in((*args, *kwargs.values()))
        if tensors and self._constants.issuperset(tensors):
            return self._call_once(func, args, kwargs)
        if self._on_product and (product := _as_product(func, args, kwargs, self._vocab_size)):
            on_product, self._on_product = self._on_product, None
            return on_product(product)
        result = self._fast.call(func, args, kwargs)
        return func(*args, **kwargs) if result is None else result

    def _call_once(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Compute a function of constants, such as a normalised weight, once for all the tiles."""
        call = tree_map_only(Tensor, lambda x: (id(x), x._version), (args, kwargs))
        key = func, repr(call), torch.is_autocast_enabled("cpu")
        if key in self._results:
            return self._results[key]
        args, kwargs = tree_map_only(Tensor, lambda x: self._mean.sources.get(x, x), (args, kwargs))
        random_state = torch.get_rng_state()
        result = func(*args, **kwargs)
        if self._constants.issuperset(_tensors_in([result])):  # a shape, say, or an edited buffer
            return result
        result = tree_map_only(Tensor, self._mean.detach, result)
        if torch.equal(random_state, torch.get_rng_state()):  # noise is drawn anew for each tile
            self._results[key] = result
            self._versions |= {tensor: tensor._version for tensor in _tensors_in([result])}
            self._constants.update(self._versions)
        return result


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors among `values`, and those in any list or tuple there."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


def _as_product(func: Any, args: Any, kwargs: dict[str, Any], vocab_size: int) -> _Product | None:
    """Return the call as a product with a (vocabulary, width) matrix, or None if it is not one."""
    if func is F.linear:
        named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        x, weight, bias = named["input"], named["weight"], named.get("bias")
    elif func in _MATMULS and not kwargs and args[1].ndim == 2:
        x, weight, bias = args[0], args[1].T, None
    elif func is torch.einsum and _LINEAR_EQUATION.fullmatch(args[0].replace(" ", "")):
        (x, weight), bias = _tensors_in(args), None
    else:
        return None
    if not (x.ndim == weight.ndim == 2 and len(weight) == vocab_size):
        return None
    is_half = torch.is_autocast_enabled("cpu")
    return _Product(x, weight, bias, torch.get_autocast_dtype("cpu") if is_half else x.dtype)
