import pytest
from lightning.pytorch import LightningModule

from support.commands import refusal, run, write_config


@pytest.fixture
def data(cache, text_file):
    arguments = f"path: {text_file}, tokenizer: byte, seq_len: 16, batch_size: 2"
    return f"{{class_path: TextFilesDM, init_args: {{{arguments}}}}}"


class Buggy(LightningModule):
    def test_step(self, batch):
        raise ValueError("a bug")


def test_a_refused_value_is_not_followed_by_the_other_types_that_were_tried(data, capsys):
    text = refusal(capsys, "fit", write_config(data), "--data.seq_len=1")
    assert text == "seq_len=1 is not valid. Pass a whole number of at least 2.\n"


def test_a_best_checkpoint_that_does_not_exist(data, capsys):
    assert "best" in refusal(capsys, "test", write_config(data), "--ckpt_path=best")


def test_a_bug_keeps_its_traceback(data):
    with pytest.raises(ValueError, match="a bug"):
        run("test", write_config(data, {"class_path": f"{__name__}.Buggy"}))
