"""The three places where a model can learn of order."""

from torch import Tensor, nn

from gptlab.model.output import Output
from gptlab.model.spec import Spec


class Position(nn.Module):
    """One for each model. Every method does nothing until a scheme overrides it."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()

    def embed(self, x: Tensor, positions: Tensor) -> Tensor | Output[Tensor]:
        """Add to the token embeddings, (batch, time, width)."""
        return x

    def transform(
        self, q: Tensor, k: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor] | Output[tuple[Tensor, Tensor]]:
        """Change queries and keys, (batch, head, time, size), before keys are cached."""
        return q, k

    def bias(self, queries: Tensor, keys: Tensor) -> Tensor | Output[Tensor] | None:
        """A term to add to the scores, (head, query, key), given the positions of both."""
        return None


class LearnedPosition(Position):
    """One learned vector for each position, added to the token's. Radford et al., 2019."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.table = nn.Embedding(spec.context, spec.width)

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        vectors: Tensor = self.table(positions)
        return x + vectors
