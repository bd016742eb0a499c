from collections import Counter

import pytest
import torch

from gptlab.data import Tokenizer
from gptlab.data.tokenizer import BYTES
from gptlab.model import Sampling
from gptlab.model.generate import generate, sample_token, stream_text
from helpers.models import scrambled

NOTHING = torch.zeros(0, dtype=torch.long)


@pytest.mark.parametrize("pos", ["learned", "rope", "alibi"])
@pytest.mark.parametrize("prompt_length", [1, 16, 20])
def test_output_equals_recomputing_the_last_window(pos, prompt_length, registry):
    model, prompt = scrambled(registry, pos=pos), list(range(prompt_length))
    sampling = Sampling(max_tokens=30, temperature=1.0)
    expected, generator = list(prompt), torch.Generator().manual_seed(0)
    for _ in range(30):
        logits = model.logits(torch.tensor([expected[-16:]]))[0, -1].detach()
        expected.append(sample_token(logits, sampling, generator))
    drawn = generate(model, prompt, sampling, torch.Generator().manual_seed(0), NOTHING)
    assert prompt + list(drawn) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "top_k": 99}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 1, "top_p": 0.01}, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_their_distribution(settings, expected):
    logits, generator = torch.tensor([0.1, 0.4, 0.2, 0.3]).log(), torch.Generator().manual_seed(0)
    counts = Counter(sample_token(logits, Sampling(**settings), generator) for _ in range(3000))
    assert [counts[id] / 3000 for id in range(4)] == pytest.approx(expected, abs=0.03)
    assert all(expected[id] for id in counts)


def test_an_id_with_no_text_is_never_drawn_and_end_of_text_stops(registry):
    padded = Tokenizer(r"[\s\S]", {byte: byte[0] for byte in BYTES}, end_of_text=256, size=300)
    model = scrambled(registry, vocabulary=300, tie_embeddings=False)
    model.head = torch.nn.Linear(48, 300)
    with torch.no_grad():
        model.head.weight.zero_()
        model.head.bias[257:], model.head.bias[[ord("a"), 256]] = 99, 50
    text = "".join(stream_text(model, padded, "", Sampling(max_tokens=40, seed=0, stop=False)))
    assert text.count("<|endoftext|>") + len(text.replace("<|endoftext|>", "")) == 40
    assert set(text.replace("<|endoftext|>", "")) == {"a"}
    stopped = "".join(stream_text(model, padded, "", Sampling(max_tokens=40, seed=0)))
    assert stopped == text.partition("<|endoftext|>")[0]
