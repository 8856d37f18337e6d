"""Runs that an earlier release starts and this code goes on with. Both import this module."""

import json
import os
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import yaml

import lm_datamodules
from lm_datamodules.cli.main import main

from . import digest, quiet_trainer, sentences, write_jsonl
from .tokenizers import small_tokenizer
from .training import Recorder, inputs_of

FIRST, SECOND = "177743a", "ec4c619"
SAVED_AT, LAST_STEP = 3, 7


def spec(name, **arguments):
    return {"class_path": f"lm_datamodules.{name}", "init_args": arguments}


TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|endoftext|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<assistant>{% endif %}"


def shouted(record):
    return record["text"].upper()


def cases(folder):
    return {FIRST: first_cases(folder), SECOND: cases_whose_defaults_have_changed(folder)}


def cases_whose_defaults_have_changed(folder):
    common = {"tokenizer": "byte", "seq_len": 16, "batch_size": 2}
    notes = {"path": f"{folder}/notes.jsonl"}
    chats = {"path": f"{folder}/chats.jsonl", "chat_template": TEMPLATE}
    with_bos = {"chunking": spec("Packed", start_with_bos=True), "add_bos": True}
    sources = {"chats": spec("ChatDM", **chats), "files": spec("TextFilesDM", **notes)}
    stages = [{"tokens": 64, "seq_len": 8}, {"tokens": 512, "seq_len": 16}]
    long = common | {"seq_len": 96}
    return {
        "named_splits": spec("TextFilesDM", path=f"{folder}/splits", **common),
        "several_files": spec("TextFilesDM", path=f"{folder}/pages", **common),
        "transformed": spec("TextFilesDM", transform=shouted, **notes | common),
        "babylm_limited": spec("BabyLMDM", max_train_tokens=2000, **common),
        "no_target": spec(
            "TextFilesDM", chunking=spec("BestFit"), **notes | common | {"seq_len": 2}
        ),
        "two_bos": spec("TextFilesDM", **notes | common | with_bos),
        "chats": spec("ChatDM", **chats | long),
        "padded_mixture": spec("MixtureDM", sources=sources, weights=[4, 1], **long),
        "staged": spec("TextFilesDM", stages=stages, path=f"{folder}/splits", **common),
    }


def first_cases(folder):
    common = {"tokenizer": "byte", "seq_len": 16, "batch_size": 2}
    trained = common | {"tokenizer": f"{folder}/tokenizer"}
    wiki = spec("WikiTextDM", **common)
    files = spec("TextFilesDM", path=f"{folder}/notes.jsonl", **common)
    tokens = spec("TokenFilesDM", path=f"{folder}/ids.npy", **common)
    sources = {"wiki": wiki, "files": files, "tokens": tokens}
    return {
        "hub": wiki,
        "hub_limited": spec("C4DM", max_train_tokens=3000, max_eval_tokens=500, **trained),
        "hub_held_out": spec("BookCorpusDM", **common),
        "hub_by_name": spec("HuggingFaceDM", dataset="roneneldan/TinyStories", **common),
        "babylm": spec("BabyLMDM", **common),
        "files": files,
        "files_best_fit": spec(
            "TextFilesDM", path=f"{folder}/notes.jsonl", chunking=spec("BestFit"), seed=5, **trained
        ),
        "characters": spec("ShakespeareDM", path=f"{folder}/play.txt", seq_len=16),
        "token_files": tokens,
        "mixture": spec("MixtureDM", sources=sources, weights=[3, 2, 1], skip_steps=[[1, 2]]),
    }


THROUGH_THE_CLI = {
    FIRST: ["hub", "files_best_fit", "token_files", "mixture"],
    SECOND: ["padded_mixture"],
}


def build(value):
    if not isinstance(value, dict):
        return value
    if "class_path" not in value:
        return {key: build(item) for key, item in value.items()}
    return getattr(lm_datamodules, value["class_path"].split(".")[1])(**build(value["init_args"]))


def rows_of(batch):
    labels = batch["labels"] if isinstance(batch, dict) else batch[1]
    return digest([inputs_of(batch).tolist(), labels.tolist()])


class Witness(Recorder):
    """`latest` is what the last one made was trained on, wherever it was made."""

    def __init__(self):
        super().__init__(rows_of)
        Witness.latest = []

    def training_step(self, batch):
        Witness.latest.append(rows_of(batch))
        return self.table[inputs_of(batch) % 300].square().mean()


def fit(data, steps, checkpoint=None):
    trainer = quiet_trainer(max_steps=steps, limit_val_batches=0)
    trainer.fit(Witness(), data, ckpt_path=checkpoint, weights_only=True)
    return trainer


def resumed_rows(data, checkpoint):
    fit(data, LAST_STEP, checkpoint)
    return Witness.latest


def held_out_rows(data):
    return [[rows_of(b) for b in islice(data.iter_batches(s), 3)] for s in ("val", "test")]


def resumed_rows_of_cli(run):
    options = f"--trainer.max_steps={LAST_STEP}", "--trainer.default_root_dir=."
    main(["fit", f"--config={run}/config.yaml", f"--ckpt_path={run}/saved.ckpt", *options])
    return Witness.latest


def write_text(folder):
    write_jsonl(folder / "notes.jsonl", sentences(200))
    (folder / "play.txt").write_text("\n".join(sentences(100)), encoding="utf-8")
    np.save(folder / "ids.npy", np.random.default_rng(0).integers(257, size=4000, dtype=np.uint16))
    small_tokenizer().save_pretrained(folder / "tokenizer")
    for name in ("splits", "pages"):
        (folder / name).mkdir()
    for seed, split in enumerate(["train", "valid", "test"]):
        write_jsonl(folder / "splits" / f"{split}.jsonl", sentences(80, seed))
    for number in range(30):
        (folder / "pages" / f"{number}.txt").write_text("\n".join(sentences(4, number)), "utf-8")
    with (folder / "chats.jsonl").open("w") as file:
        for n in range(80):
            turns = [("user", f"{n}?<|endoftext|>"), ("assistant", "no"), ("user", "so?")]
            messages = [{"role": role, "content": text, "loss_mask": 0} for role, text in turns]
            print(
                json.dumps({"messages": [*messages, {"role": "assistant", "content": f"{n}"}]}),
                file=file,
            )


def write_everything(folder, commit):
    write_text(folder)
    found, own = {}, cases(folder)[commit]
    for name, case in own.items():
        fit(build(case), SAVED_AT).save_checkpoint(checkpoint := folder / f"{name}.ckpt")
        found[name] = {
            "resumed": resumed_rows(build(case), checkpoint),
            "held_out": held_out_rows(build(case)),
        }
    for name in THROUGH_THE_CLI[commit]:
        (run := folder / name).mkdir()
        trainer = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
        trainer |= {"max_steps": SAVED_AT, "limit_val_batches": 0, "default_root_dir": str(run)}
        model = {"class_path": "support.release.Witness"}
        config = {"data": own[name], "model": model, "trainer": trainer}
        (run / "given.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        main(["fit", f"--config={run}/given.yaml"])
        (checkpoint,) = run.rglob("*.ckpt")
        checkpoint.rename(run / "saved.ckpt")
        found[name]["cli"] = resumed_rows_of_cli(run)
        os.environ.pop("PL_GLOBAL_SEED", None)
    (folder / "rows.json").write_text(json.dumps(found))


def run_as_the_release():
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False
    folder = Path(sys.argv[1])
    assert Path(lm_datamodules.__file__).is_relative_to(folder), "this is not the release"
    write_everything(folder, sys.argv[2])
