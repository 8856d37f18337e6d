from pathlib import Path

import pytest
import yaml
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI

from lm_datamodules import TextFilesDM

from support.commands import refusal, run


class Own(LightningModule):
    def __init__(self, width: int):
        super().__init__()


def written(text_file, **more):
    arguments = {"path": str(text_file), "tokenizer": "byte", "seq_len": 16, "batch_size": 2}
    data = {"class_path": "TextFilesDM", "init_args": arguments}
    config = {"data": data, "trainer": {"devices": 2, "accumulate_grad_batches": 2}} | more
    Path("config.yaml").write_text(yaml.safe_dump(config))
    return config


def step(capsys, *more):
    capsys.readouterr()
    run("inspect", "--config", "config.yaml", "--step=1", *more)
    return capsys.readouterr().out


def test_only_the_data_and_the_trainer_are_needed(text_file, capsys, caplog):
    trainer = written(text_file)["trainer"]
    wanted = step(capsys)
    assert "rank 1, micro-batch 1" in wanted
    gone = {"class_path": "not_here.Thing", "init_args": {"size": 1}}
    trainer |= {"callbacks": [gone], "logger": [gone], "strategy": gone}
    own = {"model": gone, "optimizer": gone, "lr_scheduler": gone, "notes": "a"}
    written(text_file, trainer=trainer, seed_everything=0, **own)
    assert step(capsys) == wanted
    assert "cannot be imported: not_here.Thing" in caplog.text
    run("prepare", "--config=config.yaml")
    run("export", "--config=config.yaml", "exported")
    assert Path("exported/lm-datamodules.json").exists()


def test_a_cli_with_fixed_classes(text_file, capsys):
    config = written(text_file)
    wanted = step(capsys)
    given = config | {"data": config["data"]["init_args"], "model": {"width": 3}}
    given["trainer"] = given["trainer"] | {"accelerator": "cpu"}
    cli = LightningCLI(Own, TextFilesDM, args=given, run=False, seed_everything_default=0)
    cli.parser.save(cli.config, "config.yaml", skip_none=False, overwrite=True)
    assert "--data TextFilesDM" in refusal(capsys, "prepare", "--config=config.yaml")
    assert step(capsys, "--data", "TextFilesDM") == wanted


@pytest.mark.parametrize(
    ("more", "typo"),
    [
        ({"seed_everythin": 1}, "seed_everythin"),
        ({"notes": "a"}, "'notes' is not known. Use seed_everything, trainer, data"),
        ({"trainer": {"devics": 2}}, "devics"),
        ({"trainer": {"callbacks": [{"class_path": "PerplexityCalback"}]}}, "PerplexityCalback"),
        ({"model": {"model": "gpt2", "warmup_step": 1}}, "warmup_step"),
    ],
)
def test_typos_are_still_errors(more, typo, text_file, capsys):
    written(text_file, **more)
    assert typo in refusal(capsys, "prepare", "--config=config.yaml")


def test_a_model_that_is_not_built_cannot_give_its_tokenizer(text_file, capsys):
    data = {"class_path": "TextFilesDM", "init_args": {"path": str(text_file), "seq_len": 8}}
    written(text_file, model={"width": 3}, data=data)
    assert "--data.tokenizer NAME" in refusal(capsys, "inspect", "--config=config.yaml")
    run("inspect", "--config=config.yaml", "--data.tokenizer=byte")
