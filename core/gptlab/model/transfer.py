"""Carrying trained weights into another model, for --init-from."""

from gptlab.model.build import pieces
from gptlab.model.gpt import GPT
from gptlab.support import GptlabError, note, some


def copy_weights(source: GPT, model: GPT) -> None:
    """Tensors are matched by their init keys, so a new variant can sit beside trained parts."""
    trained = {piece.key: piece.values for piece in pieces(source)}
    fresh = []
    for piece in pieces(model):
        values = trained.pop(piece.key, None)
        if values is not None and piece.role.slot == "pos" and values.ndim:
            values = values[: len(piece.values)]  # a shorter context
        if values is not None and values.shape == piece.values.shape:
            piece.values.copy_(values)
        elif values is not None and piece.role.slot in (None, "pos"):
            raise GptlabError(
                f"--init-from has {list(values.shape)} for {_name(piece.key)}, and this model "
                f"needs {list(piece.values.shape)}. Keep its vocabulary and at most its --context."
            )
        else:
            fresh.append(_name(piece.key))
    buffers = dict(source.named_buffers())
    for name, buffer in model.named_buffers():
        if name in source.state_dict() and buffers[name].shape == buffer.shape:
            buffer.copy_(buffers[name])
    if fresh:
        note(f"Not in --init-from, so newly initialised: {some(fresh)}.")
    if trained:
        note(f"In --init-from, but not in this model: {some(map(_name, trained))}.")


def _name(key: tuple[str, int]) -> str:
    return key[0].strip(".")
