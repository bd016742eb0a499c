"""Every pair of the flags that change a study's design either works or is refused."""

import itertools
from pathlib import Path

import pytest

FLAGS = {
    "ladder": "16,32",
    "folds": 2,
    "tune_lr": True,
    "multiplier": True,
    "factorial": True,
    "ablate": True,
    "match": "flops",
    "vary": "dropout=0,0.1",
}
REFUSED = {("folds", "multiplier"): "cannot go with --folds"}
# The control has a change for --ablate to remove, and the two arms can be combined.
ARMS = "norm=rmsnorm", "pos=rope", "ffn=swiglu"


def has_had_its_effect(flag, results):
    comparisons = results["comparisons"]
    match flag:
        case "ladder":
            return results["trends"] and all(each["ci"] for each in results["trends"])
        case "folds":
            return all(each["folds"] == len(each["deltas"]) == 2 for each in comparisons)
        case "tune_lr":
            return len(results["tuning"]) == len(comparisons) + len(results["tables"])
        case "multiplier":
            return all("multiplier" in each for each in comparisons)
        case "factorial":
            return results["interactions"] and all(each["ci"] for each in results["interactions"])
        case "ablate":
            return "without rmsnorm" in {each["arm"] for each in comparisons}
        case "match":
            return all(group["matched"] for group in results["tables"])
        case "vary":
            return {each["vary"]["dropout"] for each in comparisons} == {0, 0.1}


@pytest.mark.parametrize("pair", list(itertools.combinations(FLAGS, 2)), ids="+".join)
@pytest.mark.long
def test_a_pair_of_flags_works_or_is_refused(pair, tiny, cli, trained, unchecked):
    flags = tiny | {"layers": 1, "steps": 4, "eval_every": 4, "lr": 0.05, "out": "study"}
    flags |= {"seeds": 1 if "folds" in pair else 2} | {flag: FLAGS[flag] for flag in pair}
    arms = ARMS if "factorial" in pair else ARMS[:2]
    outcome = cli("study", *arms, **flags, json=True)
    if pair in REFUSED:
        outcome.refused(REFUSED[pair])
        assert not trained and not Path("study").exists()
        return
    results = outcome.ok().json
    assert all(each["verdict"] and each["ci"] for each in results["comparisons"])
    assert [flag for flag in pair if not has_had_its_effect(flag, results)] == []

    # What was stored is enough to judge it again, and to resume it without training.
    trained.clear()
    for command in (["compare", "study", "--margin=0.02"], ["resume", "study"]):
        again = cli(*command, json=True).ok().json
        for key in ("comparisons", "trends", "interactions"):
            assert again[key] == results[key]
    assert not trained
