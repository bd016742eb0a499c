"""The sample that a run ends with."""

from gptlab.data.tokenizer import Tokenizer
from gptlab.model.generate import Sampling, stream_text
from gptlab.model.gpt import GPT
from gptlab.training.progress import PreparedRun


def closing_sample(model: GPT, tokenizer: Tokenizer, prepared: PreparedRun) -> str:
    config, prompt, top_p = prepared.config, "", 1.0
    if config.output.tidy_sample:
        # From nothing, a small model begins in mid-word, and from a token or two it may loop.
        tokens = prepared.corpus.train.tokens
        ending = tokens.read(max(0, len(tokens) - config.model.context // 2), len(tokens))
        text = "".join(tokenizer.stream(ending.tolist()))
        prompt, top_p = text[: text.rfind("\n") + 1] or text, 0.8
    sampling = Sampling(max_tokens=100, top_p=top_p, seed=config.training.seed, stop=False)
    return "".join(stream_text(model, tokenizer, prompt, sampling))
