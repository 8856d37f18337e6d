"""Benchmark tasks, against real runs of lm_eval."""

import json
import math
import random
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lm_datamodules import CausalLM, Decontaminate, TasksCallback, TextFilesDM, evaluate_tasks
from lm_datamodules.errors import UserError

from support import quiet_trainer, sentences
from support.commands import logged, refusal, run, write_config
from support.processes import run_ranks
from support.strategies import CpuFSDP
from support.tokenizers import small_tokenizer

QUESTIONS = 9
LINES = sentences(200)
CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "Q: {{question}}\nA:",
    "doc_to_choice": "choices",
    "doc_to_target": "label",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    "metadata": {"version": 2.0},
}
KINDS = {
    "choice": CHOICE | {"metric_list": [*CHOICE["metric_list"], {"metric": "acc_mutual_info"}]},
    # The same examples before each question, space that ends the context, and one-token answers.
    "letters": CHOICE
    | {
        "doc_to_text": "{{question}} ",
        "target_delimiter": "",
        "doc_to_choice": ["a", "e", "t"],
        "fewshot_config": {"sampler": "first_n"},
        "metric_list": [{"metric": "acc"}, {"metric": "mcc"}],
    },
    # As in WinoGrande, the choices are contexts.
    "blank": CHOICE | {"doc_to_text": "label", "doc_to_target": "question"},
    # As in BLiMP, there is no context.
    "pairs": CHOICE | {"doc_to_text": "", "num_fewshot": 0},
    "word": {
        "output_type": "loglikelihood",
        "doc_to_text": "<s>{{question}}",
        "doc_to_target": " {{choices[0][:2]}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
}


@pytest.fixture(autouse=True)
def questions(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    # Or `datasets` would report each load to its makers.
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return write_questions(QUESTIONS)


def write_questions(count):
    draw = random.Random(0)
    rows = [
        {
            "question": LINES[number],
            "choices": [f"the é {draw.choice(LINES)[: draw.randint(3, 12)]}." for _ in range(3)],
            "label": number % 3,
        }
        for number in range(count)
    ]
    Path("questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def config_of(kind):
    files = {"data_files": {"test": str(Path("questions.jsonl").resolve())}}
    data = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    return {"task": kind, "fewshot_split": "test"} | data | KINDS[kind]


def task(kind="choice", **changes):
    Path(f"{kind}.yaml").write_text(yaml.safe_dump(config_of(kind) | changes))
    return f"{kind}.yaml"


def network(kind="llama", context=512, seed=0, **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 16, "num_key_value_heads": 2, "initializer_range": 0.5}
    config = AutoConfig.for_model(
        kind, vocab_size=430, max_position_embeddings=context, **sizes | options
    )
    return AutoModelForCausalLM.from_config(config).eval()


def harness(model, tokenizer, tasks, shots):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    return simple_evaluate(
        HFLM(model, tokenizer=tokenizer, batch_size=8),
        tasks=tasks,
        num_fewshot=shots,
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )


def assert_equal(results, wanted):
    assert results.keys() == wanted["results"].keys()
    for name, figures in wanted["results"].items():
        metrics = {
            k[:-5]: v for k, v in figures.items() if k.endswith(",none") and "stderr" not in k
        }
        assert {"bits_per_byte", *metrics} == results[name].metrics.keys()
        assert {k: results[name].metrics[k] for k in metrics} == pytest.approx(metrics, rel=1e-3)
    for name, samples in wanted["samples"].items():
        for question, sample in zip(results[name].by_question, samples, strict=True):
            loglikelihoods, is_greedy = zip(*sample["filtered_resps"], strict=True)
            assert question.loglikelihoods == pytest.approx(loglikelihoods, abs=1e-3)
            assert (question.index, question.is_greedy) == (sample["doc_id"], list(is_greedy))


def scores(result):
    return np.array([question.loglikelihoods for question in result.by_question])


@pytest.mark.parametrize(
    ("family", "shots", "context"), [("gpt2", 0, 512), ("llama2", 5, 512), ("llama2", 2, 24)]
)
def test_every_kind_of_task_scores_as_in_the_harness(family, shots, context):
    model, tokenizer = network(context=context), small_tokenizer(family)
    kinds = [kind for kind in KINDS if (family, kind) != ("llama2", "letters")]
    tasks = [task(kind) for kind in kinds] + [
        task("letters", doc_to_choice=["ab", "e a", "the"])
    ] * (family == "llama2")
    results = evaluate_tasks(model, tokenizer, tasks, shots)
    assert_equal(results, harness(model, tokenizer, tasks, shots))
    one = results["choice"]
    assert (one.shares_contexts, one.task_version, one.num_fewshot) == (True, "2.0", shots)
    assert (results["pairs"].num_fewshot, "lm_eval" in one.versions) == (0, True)


def test_a_group_has_the_harnesss_aggregate():
    Path("own").mkdir()
    Path(task("blank")).rename("own/blank.yaml")
    group = {
        "group": "both",
        "task": ["blank", config_of("pairs") | {"task": "inline"}],
        "aggregate_metric_list": [{"metric": "acc", "weight_by_size": False}],
    }
    Path("own/both.yaml").write_text(yaml.safe_dump(group))
    model, tokenizer = network(), small_tokenizer()
    results = evaluate_tasks(model, tokenizer, "own/both.yaml", reference=network(seed=1))
    both, *parts = results.values()
    assert [one.task for one in parts] == ["blank", "both::inline"]
    assert both.metrics["acc"] == pytest.approx(np.mean([one.metrics["acc"] for one in parts]))
    difference = np.mean([one.difference["acc"] for one in parts])
    assert np.mean(both.difference_interval["acc"]) == pytest.approx(difference)
    assert (both.questions, list(both.metrics)) == (2 * QUESTIONS, ["acc", "bits_per_byte"])


def plainly(model, questions):
    """Each choice on a row of its own, in bytes."""
    found = []
    for row in questions:
        for choice in row["choices"]:
            ids = torch.tensor([list(f"Q: {row['question']}\nA: {choice}".encode())])
            with torch.no_grad():
                logits = model(ids[:, :-1]).logits.float().log_softmax(-1)
            chosen = logits.gather(2, ids[:, 1:, None]).flatten()
            found.append(chosen[-len(choice.encode()) - 1 :].sum().item())
    return np.reshape(found, (-1, 3))


def whole_windows(model):
    def forward(input_ids):
        assert input_ids.shape[1] == 256
        return model(input_ids)

    return forward


@pytest.mark.parametrize(
    ("kind", "options", "wrap", "shares"),
    [
        ("gpt2", {"attn_implementation": "eager"}, None, True),
        ("mistral", {"sliding_window": 400}, None, True),
        ("mistral", {"sliding_window": 24}, None, False),
        ("bloom", {}, None, False),
        ("llama", {}, lambda model: lambda ids: model(ids), False),
        ("llama", {}, whole_windows, False),
    ],
)
def test_sharing_is_measured(kind, options, wrap, shares, questions):
    model = network(kind, **options)
    plain = task(metric_list=CHOICE["metric_list"])
    result = evaluate_tasks(wrap(model) if wrap else model, "byte", plain, seq_len=256)["choice"]
    assert result.shares_contexts == shares
    assert scores(result) == pytest.approx(plainly(model, questions), abs=1e-3)


def test_half_precision_shares_too():
    for kind, shares in [("llama", True), ("bloom", False)]:
        model = network(kind).bfloat16()
        assert evaluate_tasks(model, "byte", task())["choice"].shares_contexts == shares


def test_a_model_that_has_diverged_gets_no_finite_score():
    model = network()
    torch.nn.init.constant_(model.lm_head.weight, math.nan)
    metrics = evaluate_tasks(model, "byte", task("word"))["word"].metrics
    assert np.isnan([metrics["perplexity"], metrics["bits_per_byte"]]).all()


def test_examples_that_questions_share_are_read_once_for_many():
    write_questions(60)
    model, read = network(context=2048), []
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    evaluate_tasks(model, "byte", task("letters"), 5)
    assert sum(read) < 60 * len("".join(LINES[:5])) / 2


def test_bits_per_byte_and_paired_differences(questions):
    model, older, plain = network(), network(seed=1), task(metric_list=CHOICE["metric_list"])
    result = evaluate_tasks(model, "byte", plain, reference=older)["choice"]
    gold = [row["label"] for row in questions]
    size = sum(len(f" {row['choices'][row['label']]}".encode()) for row in questions)
    both = [plainly(one, questions) for one in (model, older)]
    own, other = (-one[range(QUESTIONS), gold].sum() / size / math.log(2) for one in both)
    assert result.metrics["bits_per_byte"] == pytest.approx(own, rel=1e-5)
    assert result.difference["bits_per_byte"] == pytest.approx(own - other, abs=1e-4)
    gains = np.subtract(*(one.argmax(1) == gold for one in both), dtype=float)
    margin = 2.306 * gains.std(ddof=1) / 3  # Student's t, for nine questions
    assert margin > 0
    wanted = [gains.mean() - margin, gains.mean() + margin]
    assert result.difference_interval["acc"] == pytest.approx(wanted, abs=1e-3)


def test_a_limit_is_a_seeded_sample_with_the_same_prompts():
    model, path = network(), task()
    whole, first, again, other = (
        evaluate_tasks(model, "byte", path, 1, limit, seed=seed)["choice"]
        for limit, seed in [(None, 0), (4, 0), (4, 0), (4, 1)]
    )
    chosen = [question.index for question in first.by_question]
    assert first == again
    assert chosen not in ([0, 1, 2, 3], [question.index for question in other.by_question])
    assert scores(first) == pytest.approx(scores(whole)[chosen], abs=1e-3)
    assert "4 of 9" in str(first)


def test_the_cache_is_used_until_the_task_changes(cache, monkeypatch):
    model, path = network(), task()
    first = evaluate_tasks(model, "byte", path)
    with monkeypatch.context() as patch:
        patch.setattr(datasets, "load_dataset", None)
        patch.setattr("lm_datamodules.tokenization.base.ByteTokenizer.encode_batch", None)
        assert evaluate_tasks(model, "byte", path) == first
    files = [file for file in (cache / "tasks").iterdir() if file.suffix != ".TAG"]
    assert sorted(file.suffix for file in files) == [".json", ".npz"]
    for file in files:
        file.write_bytes(file.read_bytes()[:200])
    assert evaluate_tasks(model, "byte", path) == first
    assert evaluate_tasks(model, "byte", task(doc_to_text="question")) != first
    write_questions(5)
    assert evaluate_tasks(model, "byte", task())["choice"].questions == 5


def module(**options):
    torch.manual_seed(0)
    config = {"n_layer": 1, "n_embd": 12, "n_positions": 128, "initializer_range": 0.5}
    return CausalLM({"model_type": "gpt2", **config}, vocab_size=257, **options)


def data(path, **options):
    options |= {"seq_len": 16, "batch_size": 2, "max_eval_samples": 4}
    return TextFilesDM(path, tokenizer="byte", **options)


def test_training_goes_on_as_without_it(text_file):
    key = "tasks/choice/acc_norm"
    callback, best = (
        TasksCallback(task(), 1, every_n_steps=2, reference="start"),
        ModelCheckpoint(monitor=key),
    )
    weights = []
    for callbacks in ([], [callback, best]):
        trainer = quiet_trainer(callbacks=callbacks, max_steps=4, enable_checkpointing=True)
        trainer.fit(model := module(), datamodule=data(text_file))
        weights.append([*model.parameters(), torch.rand(1), torch.tensor(random.getstate()[1])])
    assert all(map(torch.equal, *weights))
    wanted = evaluate_tasks(model, "byte", task(), 1, reference=module())["choice"]
    assert callback.results["choice"] == wanted
    assert best.best_model_score == pytest.approx(wanted.metrics["acc_norm"])
    difference = trainer.callback_metrics["tasks/choice/bits_per_byte_difference"]
    assert difference == pytest.approx(wanted.difference["bits_per_byte"])
    ends = [trainer.callback_metrics[f"{key}_difference_{end}"] for end in ("low", "high")]
    assert ends == pytest.approx(wanted.difference_interval["acc_norm"])
    assert trainer.callback_metrics[f"{key}_stderr"] == pytest.approx(wanted.stderr["acc_norm"])


def fit_on(ranks, strategy, path, text):
    callback = TasksCallback(path, batch_tokens=128)
    strategy = CpuFSDP(timeout=timedelta(seconds=30)) if strategy == "fsdp" else strategy
    trainer = quiet_trainer(
        devices=ranks, strategy=strategy, callbacks=[callback], max_steps=2, val_check_interval=1
    )
    trainer.fit(module(lr=0), datamodule=data(text))
    return callback.results, trainer.callback_metrics["tasks/choice/bits_per_byte"].item()


@pytest.mark.parametrize(("ranks", "strategy"), [(2, "ddp"), (3, "ddp"), (2, "fsdp")])
def test_the_figures_are_the_same_on_any_ranks(ranks, strategy, text_file):
    wanted = evaluate_tasks(module(), "byte", task(), batch_tokens=128)
    for results, bits in run_ranks(fit_on, ranks, ranks, strategy, task(), text_file):
        assert results == wanted
        assert results["choice"].shares_contexts
        assert bits == pytest.approx(wanted["choice"].metrics["bits_per_byte"])


class NeverTrains(Callback):
    def on_train_start(self, trainer, module):
        raise AssertionError("training started")


def test_mistakes_are_named_before_training(text_file, monkeypatch):
    def refused(message, *callbacks):
        trainer = quiet_trainer(callbacks=[NeverTrains(), *callbacks])
        with pytest.raises(UserError, match=message):
            trainer.fit(module(), datamodule=data(text_file))

    refused('"choice" is generative', TasksCallback(task(output_type="generate_until")))
    refused("PerplexityCallback", TasksCallback(task(output_type="loglikelihood_rolling")))
    refused(
        'could not build "choice.yaml".*nothing', TasksCallback(task(doc_to_text="{{nothing}}"))
    )
    refused("must fit in 4 tokens", TasksCallback(task(), seq_len=4))
    refused("would both log", TasksCallback(task()), TasksCallback(task(), limit=2))
    refused('no task or group "helaswag"', TasksCallback("helaswag"))
    refused("missing.yaml cannot be read", TasksCallback("missing.yaml"))
    with pytest.raises(UserError, match="limit=0.5"):
        TasksCallback("piqa", limit=0.5)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    refused(r"lm-datamodules\[tasks\]", TasksCallback("piqa"))


def test_importing_the_package_does_not_import_the_harness():
    code = "import sys, lm_datamodules; sys.exit('lm_eval' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_task_is_found_in_the_training_text_and_removed(questions):
    path = task(doc_to_text="{{question}} {{question}} {{question}}")
    leak = " ".join([questions[4]["question"]] * 3 + [questions[4]["choices"][1]])
    texts = [f"document {number}" for number in range(40)]
    Path("train.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in [*texts, leak]))
    assert data("train.jsonl", split=(1, 0)).overlap(path)[path].matched > 0
    clean = data("train.jsonl", split=(1, 0), filters=[Decontaminate(path)])
    assert clean.overlap(path)[path].matched == 0


def test_a_bare_name_is_the_task_and_a_path_is_the_file():
    Path("piqa").write_text("text")
    assert Decontaminate("piqa").texts == ({"task": "piqa"},)
    assert Decontaminate([{"task": "piqa"}]).texts == ({"task": "piqa"},)
    assert "path" in Decontaminate("./piqa").texts[0]
    with pytest.raises(UserError, match="no task of lm-eval"):
        Decontaminate("helaswag")


def test_the_commands(text_file, cache, capsys, monkeypatch):
    callbacks = [
        {"class_path": "TasksCallback", "init_args": {"tasks": [task()], "every_n_steps": 1}}
    ]
    arguments = f"{{path: {text_file}, tokenizer: byte, seq_len: 16}}"
    source = f"{{class_path: TextFilesDM, init_args: {arguments}}}"
    run("prepare", write_config(source, callbacks=callbacks))
    monkeypatch.setattr(datasets, "load_dataset", None)
    run("fit", "--config=run.yaml")
    assert len(logged("tasks/choice/acc")) == 3  # before the first step too
    for steps in (1, 2):
        trainer = quiet_trainer(max_steps=steps)
        trainer.fit(model := module(), datamodule=data(text_file))
        trainer.save_checkpoint(f"{steps}.ckpt")
    run("tasks", "1.ckpt", "2.ckpt", "--tasks", task(), "--reference=1.ckpt", "--json=out.json")
    assert "difference_interval" in capsys.readouterr().out
    saved = json.loads(Path("out.json").read_text())
    assert saved["1.ckpt"]["choice"]["difference"]["bits_per_byte"] == 0
    wanted = evaluate_tasks(model, "byte", task())["choice"].metrics
    assert saved["2.ckpt"]["choice"]["metrics"] == pytest.approx(wanted)
    assert "helaswag" in refusal(capsys, "tasks", "1.ckpt", "--tasks", "helaswag")


def test_a_real_task_by_name_needs_the_network_once(hub, shared, monkeypatch):
    from lm_eval import simple_evaluate, tasks
    from lm_eval.models.huggingface import HFLM

    name, folder = "EleutherAI/pythia-14m", Path(tasks.__file__).parent / "blimp"
    # In float32, padding alone moves this model's log-likelihoods by over 1e-3.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64)
    tokenizer = AutoTokenizer.from_pretrained(name)
    results = evaluate_tasks(model, tokenizer, "blimp_passive_1", limit=20)
    chosen = [question.index for question in results["blimp_passive_1"].by_question]
    wanted = simple_evaluate(
        HFLM(model, tokenizer=tokenizer, batch_size=8),
        tasks=["blimp_passive_1"],
        samples={"blimp_passive_1": chosen},
        task_manager=tasks.TaskManager(include_path=folder, include_defaults=False),
    )
    assert_equal(results, wanted)
    monkeypatch.setattr("socket.socket.connect", None)
    model.name_or_path = model.config.name_or_path = ""  # Or its own tokenizer would be looked up.
    assert evaluate_tasks(model, tokenizer, "blimp_passive_1", limit=20) == results
    with pytest.raises(UserError, match='"gsm8k" is generative'):
        evaluate_tasks(model, tokenizer, "gsm8k")
