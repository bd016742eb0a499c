"""A gptlab model as lm-evaluation-harness expects one."""

from collections.abc import Sequence
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from gptlab.api import TokenModel
from gptlab.model import Sampling
from gptlab.support import show_progress

_MAX_GENERATED = 256
"""The default of the harness's own back ends."""


class Adapter(TemplateLM):  # type: ignore[misc]
    """Answers the harness's three kinds of request, as its Hugging Face back end does."""

    def __init__(self, model: TokenModel) -> None:
        super().__init__()
        self._model = model

    @property
    def eot_token_id(self) -> int:
        return self._model.tokenizer.end_of_text

    def tok_encode(self, string: str, **_: Any) -> list[int]:
        return self._model.tokenizer.encode(string)

    def loglikelihood(self, requests: Sequence[Any]) -> Any:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        prompt, answer = super()._encode_pair(context, continuation)
        # In text without spaces, one token may hold the prompt's end and the whole answer.
        return prompt or [self.eot_token_id], answer or self.tok_encode(continuation)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._model.log_likelihoods([(prompt, answer) for _, prompt, answer in requests])

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            ids = self.tok_encode(*request.args)
            for window in get_rolling_token_windows(ids, self.eot_token_id, self._model.context, 1):
                owners.append(index)
                windows.append(make_disjoint_window(window))
        totals = [0.0] * len(requests)
        for index, (value, _) in zip(owners, self._model.log_likelihoods(windows), strict=True):
            totals[index] += value
        return totals

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        texts = []
        with show_progress("Generating", len(requests)) as advance:
            for index, (prompt, options) in enumerate(request.args for request in requests):
                options = normalize_gen_kwargs(options, _MAX_GENERATED)
                sampling = Sampling(
                    max_tokens=options["max_gen_toks"],
                    temperature=options.get("temperature", 1) if options["do_sample"] else 0,
                    top_k=options.get("top_k"),
                    top_p=options.get("top_p", 1),
                    seed=index,
                )
                # Room is left for the answer. In a context too short for that, the window slides.
                room = self._model.context - sampling.max_tokens
                ids = self.tok_encode(prompt)[-room if room > 0 else 0 :] or [self.eot_token_id]
                texts.append(self._model.generate(ids, sampling, options["until"]))
                advance(1)
        return texts
