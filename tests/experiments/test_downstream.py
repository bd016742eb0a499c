"""`eval --tasks` and `eval --stride`, against the harness's own back end and transformers."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
import transformers as hf
import yaml

import gptlab
from gptlab_experiments.study.arms import Arm, ArmResults, Candidate
from gptlab_experiments.study.metrics import VAL_LOSS, Scorer
from gptlab_experiments.study.verdict.contrast import VerdictConfig
from helpers import TINY, WORDS, process, prose
from helpers.servers import Wandb

ACC = [{"metric": "acc"}, {"metric": "acc_norm"}]
CHOICE = {"output_type": "multiple_choice", "doc_to_text": "question", "metric_list": ACC}
TASKS = {
    "quiz": CHOICE | {"doc_to_choice": "choices", "doc_to_target": "label"},
    "by_text": CHOICE
    | {"doc_to_choice": "choices", "doc_to_target": "answer", "num_fewshot": 1}
    | {"fewshot_split": "test"},
    "prompts": CHOICE
    | {"doc_to_text": "label", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "last_word": {
        "output_type": "loglikelihood",
        "doc_to_text": "question",
        "doc_to_target": " {{answer}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "whole": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question * 3}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["\n", "t "], "max_gen_toks": 6},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(autouse=True)
def _task_files(monkeypatch, tmp_path, _in_a_folder_of_its_own):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    draw, items = random.Random(0), []
    for index in range(12):
        choices = draw.sample(WORDS, 4)
        item = {"question": prose(index % 6 + 1, index) + " the", "choices": choices}
        items.append(item | {"label": index % 4, "answer": choices[index % 4]})
    Path("items.jsonl").write_text("\n".join(map(json.dumps, items)), encoding="utf-8")
    for name, task in TASKS.items():
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "items.jsonl"}}}
        definition = {"task": name, "test_split": "test", **data, **task}
        Path(f"{name}.yaml").write_text(yaml.safe_dump(definition), encoding="utf-8")


@pytest.fixture(scope="module")
def run(tmp_path_factory, corpus):
    settings = TINY | {"data": str(corpus), "context": 32, "steps": 40, "eval_every": 40}
    return gptlab.train(**settings, lr=0.02, pos="learned", out=tmp_path_factory.mktemp("r") / "r")


def theirs(model, names):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    return lm_eval.simple_evaluate(
        HFLM(model, device="cpu", dtype="float32"),
        tasks=[f"{name}.yaml" for name in names],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=10,
    )


def assert_equal_to_the_harness(ours, expected):
    for name, scores in expected["results"].items():
        reported = {k.removesuffix(",none"): v for k, v in scores.items() if k.endswith(",none")}
        reported.pop("perplexity_stderr", None)  # a bootstrap
        reported = {key: value for key, value in reported.items() if value != "N/A"}
        assert {key: ours[name][key] for key in reported} == pytest.approx(reported, rel=1e-4)
        samples = expected["samples"][name]
        if name == "write":
            continue
        right = [s["resps"][s["doc"]["label"] % len(s["resps"])][0] for s in samples]
        values = [each if name == "whole" else each[0] for each in right]
        found = ours[name]["log_likelihood"], ours[name]["log_likelihood_stderr"]
        assert found == pytest.approx((np.mean(values), scipy.stats.sem(values)), rel=1e-4)


@pytest.mark.long
def test_every_kind_of_task_scores_as_in_the_harnesss_own_back_end(run, cli):
    cli("export", run.folder, "out").ok()
    listed = ",".join(f"{name}.yaml" for name in TASKS)
    ours = cli("eval", run.folder, tasks=listed, json=True).ok().json["tasks"]
    expected = theirs("out", TASKS)
    assert_equal_to_the_harness(ours, expected)
    assert (ours["quiz"]["items"], ours["quiz"]["chance"], ours["whole"]["chance"]) == (
        12,
        0.25,
        None,
    )

    # Random answers are never matched, so the model's own are made the right ones.
    items = [s["doc"] | {"answer": s["resps"][0][0]} for s in expected["samples"]["write"]]
    assert any(item["answer"] for item in items)
    Path("items.jsonl").write_text("\n".join(map(json.dumps, items)), encoding="utf-8")
    again = cli("eval", run.folder, tasks="write.yaml", json=True).ok().json["tasks"]
    assert again["write"]["exact_match"] == 1


@pytest.mark.long
def test_distilgpt2_scores_as_in_the_harnesss_own_back_end(cli):
    name, tasks = "distilbert/distilgpt2", ["quiz", "last_word"]
    try:
        expected = theirs(name, tasks)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    ours = cli("eval", f"hf:{name}", tasks="quiz.yaml,last_word.yaml", json=True).ok().json
    assert_equal_to_the_harness(ours["tasks"], expected)


def test_an_answer_longer_than_the_context_is_scored_in_windows(run, cli):
    ours = cli("eval", run.folder, tasks="last_word.yaml", limit=1, context=2, json=True).ok().json
    item, model = json.loads(Path("items.jsonl").read_bytes().splitlines()[0]), run.load()
    prompt, ids = (
        model.encode(item["question"]),
        model.encode(f"{item['question']} {item['answer']}"),
    )
    assert len(ids) - len(prompt) > 2
    expected = sum(
        model.logits(ids[end - 2 : end])[-1].log_softmax(0)[ids[end]].item()
        for end in range(len(prompt), len(ids))
    )
    scores = ours["tasks"]["last_word"]
    assert (scores["log_likelihood"], scores["items"]) == (pytest.approx(expected, abs=1e-4), 1)


def test_an_accuracy_at_chance_is_called_so(run, cli):
    assert "the accuracy is at chance, 25%" in cli("eval", run.folder, tasks="quiz.yaml").ok().out


@pytest.mark.long
def test_wandb_gets_the_scores_and_no_path(run):
    with Wandb() as server:
        env = server.env | {"HF_DATASETS_CACHE": str(Path("datasets").absolute())}
        answer = process("eval", run.folder, tasks="quiz.yaml", json=True, env=env).ok().json
    ((row,),) = server.history.values()
    assert {key: row[f"tasks/quiz/{key}"] for key in answer["tasks"]["quiz"]} == answer["tasks"][
        "quiz"
    ]
    assert server.config(*server.runs)["width"] == 32
    assert "corpus.txt" not in json.dumps(server.runs)


def test_an_accuracy_above_chance_is_not(run, cli):
    item = {"question": "the", "choices": ["cat", "\x01\x02\x03"], "label": 0}
    Path("items.jsonl").write_text(f"{json.dumps(item)}\n" * 9, encoding="utf-8")
    scores = cli("eval", run.folder, tasks="quiz.yaml", json=True).ok().json["tasks"]["quiz"]
    assert (scores["acc"], scores["chance"], scores["at_chance"]) == (1, 0.5, False)


def test_mistakes_are_named(run, cli, monkeypatch):
    cli("eval", run.folder, tasks="none.yaml").refused("none.yaml", "does not exist")
    cli("eval", run.folder, limit=3).refused("--limit applies to --tasks")
    cli("eval", run.folder, tasks="quiz.yaml", stride=4).refused("--stride applies to text")
    cli("eval", run.folder, tasks="quiz.yaml", metric="acc").refused("--metric applies to a study")
    cli("eval", run.folder, stride=33).refused("would skip tokens")
    Path("items.jsonl").write_text('{"other": 1}', encoding="utf-8")
    cli("eval", run.folder, tasks="last_word.yaml").refused(
        "could not load last_word.yaml", "answer"
    )
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    cli("eval", run.folder, tasks="quiz.yaml").refused(".[eval]")


@pytest.mark.parametrize(
    "key", ["task", "dataset_path", "doc_to_text", "doc_to_target", "doc_to_choice"]
)
def test_a_key_that_a_task_lacks_is_named(key, run, cli):
    definition = yaml.safe_load(Path("quiz.yaml").read_bytes())
    del definition[key]
    Path("part.yaml").write_text(yaml.safe_dump(definition), encoding="utf-8")
    cli("eval", run.folder, tasks="part.yaml").refused(f"part.yaml lacks {key}.")


@pytest.mark.parametrize(
    ("text", "key"), [("", "task"), ("- quiz", "task"), ("task: [quiz, whole]", "group")]
)
def test_a_file_that_defines_no_task_is_refused(text, key, run, cli):
    Path("part.yaml").write_text(text, encoding="utf-8")
    cli("eval", run.folder, tasks="part.yaml").refused(f"part.yaml lacks {key}")


def test_a_task_may_take_its_keys_from_another_file(run, cli):
    Path("part.yaml").write_text("include: quiz.yaml\ntask: again", encoding="utf-8")
    scores = cli("eval", run.folder, tasks="part.yaml,quiz.yaml", json=True).ok().json["tasks"]
    assert scores["again"] == scores["quiz"]


@pytest.mark.long
def test_the_harnesss_names_are_known(run, cli):
    cli("eval", run.folder, tasks="helaswag").refused("no task 'helaswag'", "hellaswag")


@pytest.mark.long
def test_a_study_is_judged_on_each_task_by_seed_and_by_item(tiny, cli, trained):
    settings = tiny | {"steps": 30, "eval_every": 30, "seeds": 3, "out": "study"}
    arms = cli("study", "lr=1e-6", "lr=0.005", **settings, json=True).ok().json["tables"][0]["arms"]
    Path("both.yaml").write_text("group: both\ntask: [quiz, prompts]", encoding="utf-8")
    answer = cli("eval", "study", tasks="last_word.yaml,both.yaml", json=True).ok().json
    single, group = answer["comparisons"]
    assert (single["metric"], single["verdict"]) == ("last_word/log_likelihood", "better")
    assert (group["vary"], group["items"]) == ({"tasks": "both"}, 24)
    assert "the accuracy of lr=1e-6 is at chance, 0%" in single["caveats"]
    assert answer["tasks"]["last_word"].keys() == {*arms[0]["runs"], *arms[1]["runs"]}

    def by_item(folder):
        model, values = gptlab.load(folder), []
        for item in map(json.loads, Path("items.jsonl").read_bytes().splitlines()):
            ids = model.encode(f"{item['question']} {item['answer']}")[-17:]
            scored = model.logits(ids[:-1]).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
            values.append(scored[-len(item["answer"].encode()) - 1 :].sum().item())
        return values

    control, arm = (np.array([*map(by_item, each["runs"])]) for each in arms)
    deltas = arm - control
    # The mean squares of a two-way analysis of variance.
    squares = [12 * deltas.mean(1).var(ddof=1), 3 * deltas.mean(0).var(ddof=1)]
    residual = (35 * deltas.var(ddof=1) - 2 * squares[0] - 11 * squares[1]) / 22
    t_seeds, t_items = scipy.stats.t.ppf(1 - 0.05 / 4, [2, 11])
    half_width = math.sqrt((t_seeds**2 * squares[0] + t_items**2 * (squares[1] - residual)) / 36)
    expected = deltas.mean() - half_width, deltas.mean() + half_width
    assert single["ci"] == pytest.approx(expected, rel=1e-3)

    with Wandb() as server:
        env = server.env | {"HF_DATASETS_CACHE": str(Path("datasets").absolute())}
        by_accuracy = process("eval", "study", tasks="quiz.yaml", metric="acc", env=env).ok().out
    assert " in acc." in by_accuracy
    assert "Every seed meets the same items" in by_accuracy
    ((row,),) = server.history.values()
    assert row["task_verdicts"]["nrows"] == 2
    cli("eval", "study", tasks="last_word.yaml", metric="perplexity").refused("log_likelihood")


@pytest.mark.parametrize(("stride", "words"), [(1, 12), (7, 40), (16, 40), (32, 40), (8, 2)])
def test_a_stride_gives_the_usual_overlapping_perplexity(stride, words, run, cli):
    Path("a.txt").write_bytes(prose(words, seed=3).encode())
    cli("export", run.folder, "out").ok()
    model = hf.AutoModelForCausalLM.from_pretrained("out")
    ids = torch.tensor([256, *Path("a.txt").read_bytes()])
    losses, scored = [], 1
    for start in range(0, len(ids), stride):
        window = ids[start : start + 33]
        own = torch.nn.functional.cross_entropy(
            model(window[None, :-1]).logits[0], window[1:], reduction="none"
        )
        losses += own[scored - start - 1 :].tolist()
        if (scored := start + len(window)) == len(ids):
            break
    for more in ({}, {"by_position": True}):
        score = cli("eval", run.folder, data="a.txt", stride=stride, json=True, **more).ok().json
        assert score["tokens"] == len(losses) == len(ids) - 1
        assert score["perplexity"] == pytest.approx(math.exp(np.mean(losses)), rel=1e-5)


@pytest.mark.parametrize(("of_seeds", "of_items"), [(0, 1), (0.1, 0), (0.1, 1)])
def test_an_interval_by_seed_and_item_holds_in_95_of_100_studies(of_seeds, of_items):
    class ByItem(Scorer):
        def by_item(self, run):
            return run

    random, misses = np.random.default_rng(0), 0
    for _ in range(1000):
        by_seed, by_item = random.normal(0, of_seeds, (4, 1)), random.normal(0, of_items, 100)
        deltas = by_seed + by_item + random.normal(0, 0.5, (4, 100))
        runs = {Candidate(1): dict(enumerate(deltas.tolist()))}
        arm = ArmResults(Arm("a"), runs, scorer=ByItem())
        config = VerdictConfig(0, 1).allowing_for_items({arm: 1}, 1)
        low, high = config.judge(deltas.mean(1), VAL_LOSS, 0, 1).ci
        misses += not low < 0 < high
    assert 20 < misses < 65
