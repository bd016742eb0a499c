"""A run far longer than its text is told so before it trains."""

import pytest

from gptlab.training.loop import Loop
from gptlab_experiments.study.launch.scheduler import Scheduler


@pytest.fixture
def before_training(cli, trained, monkeypatch, capsys):
    """Returns what a command prints before its first training step."""

    class StartedError(Exception):
        pass

    def stop(*_):
        raise StartedError

    def run(*words, **flags):
        with pytest.raises(StartedError):
            cli(*words, **flags)
        return capsys.readouterr().err

    monkeypatch.setattr(Loop, "run", stop)
    monkeypatch.setattr(Scheduler, "run", stop)
    return run


@pytest.mark.parametrize(
    "command", [[], pytest.param(["study", "baseline", "rope"], marks=pytest.mark.long)], ids=str
)
@pytest.mark.parametrize(
    ("tokens", "epochs", "validation"),
    [(17_984, None, False), (449_984, "500", False), (1_800_000, "2,000", True)],
)
def test_many_epochs_and_little_validation_draw_a_warning(
    command, tokens, epochs, validation, before_training, tiny, tmp_path
):
    (tmp_path / "text.txt").write_text("".join(f"{n:03} " for n in range(250)))
    del tiny["steps"]
    told = before_training(*command, **tiny | {"data": "text.txt"}, tokens=tokens)
    assert told.count("epochs, so the model may memorise") == bool(epochs)
    assert not epochs or f"for {epochs} epochs" in told
    assert ("The validation split has only 100 tokens" in told) == validation
