"""What `CausalLM` exchanges between ranks, in real processes."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist
from lightning import Callback
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from lm_datamodules import CausalLM, PerDocument, PromptDM, TextFilesDM

from support import quiet_trainer, sentences, write_jsonl
from support.commands import TINY
from support.processes import run_ranks


class Counting(Callback):
    def on_train_start(self, trainer, module):
        self.calls = Counter()
        for name in ("all_reduce", "barrier"):
            setattr(dist, name, self.counted(name, getattr(dist, name)))

    def counted(self, name, function):
        return lambda *args, **kwargs: self.calls.update([name]) or function(*args, **kwargs)

    def on_train_batch_end(self, *_):
        self.by_last_batch = dict(self.calls)


def count_collectives(path):
    found = []
    for batch_format in ("hf", "xy"):
        options = {"tokenizer": "byte", "seq_len": 16, "batch_size": 2, "split": (1, 0)}
        data = TextFilesDM(path, chunking=PerDocument(), batch_format=batch_format, **options)
        counting = Counting()
        options = {"max_steps": 2, "accumulate_grad_batches": 4, "callbacks": [counting]}
        quiet_trainer(devices=2, **options).fit(CausalLM(TINY, vocab_size=257), data)
        found.append(counting.by_last_batch)
    return found


def test_one_collective_a_step(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", sentences(64))
    assert run_ranks(count_collectives, 2, path) == [[{"all_reduce": 2}] * 2] * 2


class Sharded(CausalLM):
    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            for part in (m for m in self.model.modules() if isinstance(m, torch.nn.Embedding)):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])


def predict(ranks, is_plain):
    """The model repeats a prompt's last token, so only those that end in EOS stop early."""
    torch.manual_seed(0)
    if is_plain:
        model = Sharded(torch.nn.Embedding.from_pretrained(torch.eye(257)), max_new_tokens=4)
    else:
        config = TINY | {"tie_word_embeddings": False, "n_embd": 64}
        model = Sharded(config, vocab_size=257, max_new_tokens=4)
        weight = model.model.get_input_embeddings().weight
        model.model.lm_head.weight.data = weight.data.mul_(100).clone()
    data = PromptDM([*"abc"], target_column=None, tokenizer="byte", seq_len=24, eos_token="b")
    strategy = ModelParallelStrategy(ranks, 1) if ranks > 1 else "auto"
    batches = quiet_trainer(devices=ranks, strategy=strategy).predict(model, data)
    return [text for batch in batches for text in batch["generated"]]


@pytest.mark.parametrize("is_plain", [False, True])
def test_sharded_ranks_that_stop_at_different_tokens(is_plain):
    assert predict(1, is_plain) == ["aaaa", "", "cccc"]
    assert run_ranks(predict, 2, 2, is_plain) == [["aaaa", "cccc"], [""]]
