"""`evaluate_tasks` against `lm_eval` at each batch size, on the first questions of real tasks.

Ours is the whole call, with a warm cache. Of `lm_eval`, only its model's `loglikelihood` is timed:
not loading the tasks, building the prompts or grading.
"""

import tempfile
import time
from argparse import ArgumentParser
from functools import partial
from pathlib import Path

import numpy as np
import yaml
from lm_eval import simple_evaluate, tasks
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_datamodules import evaluate_tasks

# Each task's YAML in the harness, and the split that it scores.
TASKS = {
    "hellaswag": ("hellaswag/hellaswag.yaml", "validation"),
    "arc_easy": ("arc/arc_easy.yaml", "test"),
    "piqa": ("piqa/piqa.yaml", "validation"),
    "winogrande": ("winogrande/default.yaml", "validation"),
    "lambada_openai": ("lambada/lambada_openai.yaml", "test"),
}


def timed(function, *args, **options):
    """The result, and [CPU seconds, wall seconds]."""
    start = np.array([time.process_time(), time.perf_counter()])
    result = function(*args, **options)
    return result, np.array([time.process_time(), time.perf_counter()]) - start


class TimedHFLM(HFLM):
    def loglikelihood(self, requests):
        result, self.seconds = timed(super().loglikelihood, requests, disable_tqdm=True)
        return result


def shortened(name: str, questions: int, folder: str) -> str:
    """The YAML of a task with only its first questions."""
    file, split = TASKS[name]
    splits = {split: f"{split}[:{questions}]"}
    if name != "lambada_openai":
        splits["train"] = "train"
    config = {"include": str(Path(tasks.__file__).parent / file), "task": name}
    path = Path(folder, f"{name}.yaml")
    path.write_text(yaml.safe_dump(config | {"dataset_kwargs": {"split": splits}}))
    return str(path)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS)[:3])
    parser.add_argument("--shots", type=int, default=0)
    parser.add_argument("--questions", type=int, default=100, help="Of each task.")
    parser.add_argument("--batch_sizes", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).to(args.device)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    with tempfile.TemporaryDirectory() as folder:
        paths = [shortened(name, args.questions, folder) for name in args.tasks]
        ours = partial(evaluate_tasks, model, tokenizer, paths, args.shots, cache_dir=folder)
        ours(limit=1)
        results, own = timed(ours)
        print(f"lm-datamodules: {own[0]:.2f} s of CPU, {own[1]:.2f} s in all")
        runs = []
        for size in args.batch_sizes:
            peer = TimedHFLM(model, tokenizer=tokenizer, batch_size=size)
            manager = tasks.TaskManager(include_defaults=False)
            wanted = simple_evaluate(
                peer, tasks=paths, num_fewshot=args.shots, task_manager=manager, bootstrap_iters=0
            )
            runs.append(wanted["samples"])
            (cpu, wall), (cpu_ratio, ratio) = peer.seconds, peer.seconds / own
            print(
                f"lm_eval, batch {size}: {cpu:.2f} s of CPU ({cpu_ratio:.2f}×), "
                f"{wall:.2f} s in all ({ratio:.2f}×)"
            )
    for name, result in results.items():
        theirs = [[ll for one in run[name] for ll, _ in one["filtered_resps"]] for run in runs]
        gaps = np.subtract([ll for one in result.by_question for ll in one.loglikelihoods], theirs)
        figures = wanted["results"][name]
        metrics = [
            f"{metric} {value:.4f} and {figures[key]:.4f}"
            for metric, value in result.metrics.items()
            if (key := f"{metric},none") in figures
        ]
        print(
            f"{name}: {gaps.shape[1]} log-likelihoods within {abs(gaps).max():.1e} "
            f"(lm_eval's own within {np.ptp(theirs, axis=0).max():.1e}); "
            f"{', '.join(metrics)}; shares contexts: {result.shares_contexts}"
        )


if __name__ == "__main__":
    main()
