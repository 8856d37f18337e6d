"""Running the command line in this process."""

import csv
from pathlib import Path

import pytest
import yaml

from lm_datamodules.cli.main import main

TINY = {"model_type": "gpt2", "n_layer": 1, "n_head": 1, "n_embd": 8, "n_positions": 32}
TINY_LLAMA = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.5,
}
QUIET = {
    "accelerator": "cpu",
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 1,
    "logger": {"class_path": "CSVLogger", "init_args": {"save_dir": "."}},
}


def run(*arguments):
    main([str(argument) for argument in arguments])


def refusal(capsys, *arguments):
    """The message with which the command fails."""
    with pytest.raises(SystemExit) as exit_:
        run(*arguments)
    assert exit_.value.code == 1
    errors = capsys.readouterr().err
    assert errors.count("lm-datamodules: error: ") == 1
    return errors.partition("lm-datamodules: error: ")[2]


def write_config(data, model=None, **trainer):
    """`data` is YAML, since how a value is typed matters."""
    rest = {"model": model or {"model": TINY}, "trainer": QUIET | {"max_steps": 2} | trainer}
    Path("run.yaml").write_text(f"data: {data}\n{yaml.safe_dump(rest)}")
    return "--config=run.yaml"


def logged(key, version=0):
    with open(f"lightning_logs/version_{version}/metrics.csv") as file:
        return [float(row[key]) for row in csv.DictReader(file) if row[key]]
