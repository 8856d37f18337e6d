"""What only a GPU can show. These skip without one."""

import pytest
import torch

from lm_datamodules import BestFit, CausalLM, Packed, TextFilesDM

from support import quiet_trainer, sentences, write_jsonl
from support.training import Recorder

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", sentences(2000))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("accelerator", ["cpu", "cuda"])
def test_batches_are_pinned_for_a_gpu_alone(corpus, workers, accelerator):
    pinned = []

    class Watched(TextFilesDM):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            pinned.append(batch["input_ids"].is_pinned())
            return batch

    data = Watched(corpus, tokenizer="byte", seq_len=32, num_workers=workers)
    quiet_trainer(accelerator=accelerator, devices=1, fast_dev_run=2).fit(Recorder(len), data)
    assert pinned == [accelerator == "cuda"] * 4


@pytest.mark.parametrize("chunking", [Packed(), BestFit()])
@pytest.mark.parametrize("batch_format", ["hf", "xy"])
def test_validation_loss_equals_the_cpus_and_training_lowers_it(corpus, chunking, batch_format):
    data = TextFilesDM(
        corpus, tokenizer="byte", seq_len=64, chunking=chunking, batch_format=batch_format
    )
    model = CausalLM(CONFIG, vocab_size=257, lr=1e-2)

    def loss(accelerator):
        trainer = quiet_trainer(accelerator=accelerator, devices=1)
        return trainer.validate(model, data, verbose=False)[0]["val/loss"]

    before = loss("cpu")
    assert loss("cuda") == pytest.approx(before, rel=1e-4)
    trainer = quiet_trainer(accelerator="cuda", devices=1, precision="bf16-mixed", max_steps=40)
    trainer.fit(model, data)
    assert loss("cuda") < before / 2
