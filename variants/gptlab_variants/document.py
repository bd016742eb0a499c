"""Document masking: a sequence may hold several documents, and none attends to another."""

from torch import Tensor

from gptlab import Context, GptlabError, Modifier, Spec, Variant, hookimpl


class DocumentMask(Modifier):
    """A query sees the keys from the latest end-of-text token on. Zhao et al., arXiv 2402.13991."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        if spec.end_of_text is None:
            raise GptlabError(
                "--attn document needs to know which token ends a document. Pass the --tokenizer "
                "that made the token files."
            )
        self.end_of_text = spec.end_of_text

    def on_mask(self, queries: Tensor, keys: Tensor, context: Context) -> Tensor:  # type: ignore[override]
        documents = (context.all_ids == self.end_of_text).cumsum(-1)
        return documents[:, queries, None] == documents[:, None, keys]


@hookimpl(trylast=True)
def gptlab_variants() -> list[Variant]:
    return [Variant("attn", "document", DocumentMask)]
