"""A step's gradient, and the count of its tokens, do not depend on how the step is divided."""

import warnings
from functools import partial
from itertools import islice, product
from pathlib import Path

import pytest
import torch
from lightning import LightningModule
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.data import warning_cache
from lightning.pytorch.utilities.rank_zero import rank_zero_only
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

from lm_datamodules import (
    BestFit,
    CausalLM,
    MixtureDM,
    Packed,
    PerDocument,
    PromptDM,
    Stage,
    TextFilesDM,
)

from support import quiet_trainer, sentences, write_jsonl
from support.processes import run_ranks
from support.training import inputs_of

TEXTS = [text[: 3 + n * 7 % 23] for n, text in enumerate(sentences(45))]
# Two rows leave a third rank with a filler, and five and seven divide among no number of ranks.
CUT = [Stage(48, 16, 8), Stage(160, 80, 16), Stage(448, 224, 32)]
WHOLE = [Stage(128, 64), Stage(320, 160), Stage(448, 224)]
OPTIONS = {"tokenizer": "byte", "seq_len": 32, "seed": 0, "add_eos": False}
RATE, CLIP = 0.5, 0.05


@pytest.fixture(autouse=True)
def _text(cache):
    write_jsonl(Path("a.jsonl"), TEXTS)


def text(**options):
    return TextFilesDM("a.jsonl", **OPTIONS | {"split": (1, 0)} | options)


def prompts(**options):
    pairs = [(one[: len(one) // 2], one[len(one) // 2 :]) for one in TEXTS]
    return PromptDM(pairs, **OPTIONS | {"split": (1, 0)} | options)


def mixture(**options):
    sources = {"fit": text(chunking=BestFit()), "packed": text()}
    return MixtureDM(sources, {"fit": 2, "packed": 1}, **OPTIONS | options)


KINDS = {
    "best fit": (partial(text, chunking=BestFit()), CUT),
    "best fit with a mask": (partial(text, chunking=BestFit(isolate_documents=False)), CUT),
    "per document": (partial(text, chunking=PerDocument()), WHOLE),
    "isolated": (partial(text, chunking=Packed(isolate_documents=True)), CUT),
    "masked": (prompts, WHOLE),
    "masked and packed": (partial(prompts, chunking=BestFit(isolate_documents=True)), WHOLE),
    "xy": (partial(text, chunking=BestFit(), batch_format="xy"), CUT),
    "mixture": (mixture, CUT),
}


class Bigram(torch.nn.Module):
    def __init__(self):
        super().__init__()
        seeded = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float64}
        self.table = torch.nn.Parameter(torch.randn(300, 3, **seeded))
        self.head = torch.nn.Parameter(torch.randn(3, 300, **seeded))

    def forward(self, input_ids, attention_mask=None, position_ids=None, use_cache=None):
        return self.table[input_ids] @ self.head


def gpt2(kind=GPT2LMHeadModel):
    torch.manual_seed(0)
    sizes = {"vocab_size": 300, "n_positions": 32, "n_embd": 8, "n_layer": 1, "n_head": 1}
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    return kind(GPT2Config(**sizes, **no_dropout)).double()


class Ours(CausalLM):
    def configure_optimizers(self):
        # Adam would hide a gradient of the wrong size.
        return torch.optim.SGD(self.parameters(), RATE)


class Theirs(LightningModule):
    configure_optimizers = Ours.configure_optimizers

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, position_ids=None):
        output = self.model(input_ids, position_ids=position_ids, use_cache=False)
        return getattr(output, "logits", output)

    def validation_step(self, batch):
        pass

    def training_step(self, batch):
        if isinstance(self.model, Bigram):
            loss = loss_and_targets(self.model, batch)[0] / batch["num_items_in_batch"]
        else:
            loss = self.model(**batch).loss
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss


def loss_and_targets(model, batch):
    if isinstance(batch, dict):
        output = model(**{k: batch[k] for k in batch.keys() - {"labels", "num_items_in_batch"}})
        logits, targets = getattr(output, "logits", output)[:, :-1], batch["labels"][:, 1:]
    else:
        logits, targets = model(batch[0]), batch[1]
    total = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    return total, (targets != -100).sum()


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def plain_loop(model, steps, clip=None):
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for step in steps:
        totals, targets = zip(*(loss_and_targets(model, batch) for batch in step), strict=True)
        optimizer.zero_grad()
        (sum(totals) / max(1, sum(targets))).backward()
        if clip:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        optimizer.step()
    return weights_of(model)


def real_tokens(steps):
    """Every token is a byte, and padding is not."""
    return sum(int((inputs_of(batch) < 256).sum()) for step in steps for batch in step)


def in_fours(batches):
    assert len(batches) % 4, "the last step must be short"
    return [batches[first : first + 4] for first in range(0, len(batches), 4)]


def fit(model, data, ranks=1, resume=None, **options):
    spread = {"devices": ranks, "strategy": "ddp"} if ranks > 1 else {}
    trainer = quiet_trainer(**spread | options)
    trainer.fit(model, data, ckpt_path=resume)
    return trainer


def train_every_way(ranks):
    """Each case's greatest difference from the plain loop, and the most that it may be."""
    found = {}

    def compare(name, model, data, wanted, most=1e-9, **options):
        fit(model, data, ranks, **options)
        found[name] = float((weights_of(model) - wanted).abs().max()), most

    for number, (name, (make, stages)) in enumerate(KINDS.items()):
        steps = list(make(stages=stages, batch_size=7).iter_steps(rank=0, world_size=1))
        assert {len(step) for step in steps} == {1}
        wanted = plain_loop(Bigram(), steps)
        for size, kind in zip((1, 3)[:: (-1) ** (number + ranks)], (Ours, Theirs), strict=True):
            kind = Ours if name == "xy" else kind
            data = make(stages=stages, batch_size=size)
            compare((name, size, kind.__name__), kind(Bigram()), data, wanted)
            assert data.tokens_seen == real_tokens(steps), name

    make = partial(text, chunking=BestFit(), stages=CUT)
    steps = list(make(batch_size=7).iter_steps(rank=0, world_size=1))
    # Transformers computes its loss in single precision.
    data = make(batch_size=1)
    compare("transformers", Theirs(gpt2()), data, plain_loop(gpt2(), steps), 1e-5)
    for weighted in (False, True):
        data, wanted = (
            make(batch_size=1, token_weighted=weighted),
            plain_loop(Bigram(), steps, CLIP),
        )
        compare(("clipped", weighted), Ours(Bigram()), data, wanted, gradient_clip_val=CLIP)

    batches = list(islice(prompts(batch_size=6).iter_batches(rank=0, world_size=1), 14))
    steps = in_fours(batches[:7]) + in_fours(batches[7:])
    options = {"accumulate_grad_batches": 4, "max_epochs": 2}
    for kind in (Ours, Theirs):
        data = prompts(batch_size=6 // ranks)
        wanted = plain_loop(Bigram(), steps)
        compare(("no stages", kind.__name__), kind(Bigram()), data, wanted, **options)
        assert data.tokens_seen == real_tokens(steps)

    # Lightning's own sampler deals these out to the ranks.
    loader = DataLoader(batches[:6], batch_size=None)
    dealt = torch.utils.data.DistributedSampler(batches[:6], 1, 0, shuffle=ranks > 1)
    ordered = [batches[index] for index in dealt]
    wanted = plain_loop(Bigram(), [ordered[: 4 * ranks], ordered[4 * ranks :]][: 1 + (ranks == 1)])
    compare("plain loader", Ours(Bigram()), loader, wanted, **options | {"max_epochs": 1})
    return found


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_weights_are_those_of_a_plain_loop(ranks):
    for found in run_ranks(train_every_way, ranks, ranks) if ranks > 1 else [train_every_way(1)]:
        assert {name: gap for name, (gap, most) in found.items() if not gap < most} == {}


class Deaf(GPT2LMHeadModel):
    def forward(self, num_items_in_batch=None, **batch):
        return super().forward(**batch)


@pytest.mark.parametrize("chunking", [PerDocument(), BestFit()])
@pytest.mark.parametrize("kind", [Deaf, GPT2LMHeadModel])
def test_a_models_own_loss_is_exact_whether_or_not_it_takes_the_count(kind, chunking):
    warning_cache.clear()
    make = partial(prompts, chunking=chunking, stages=WHOLE)
    wanted = plain_loop(gpt2(), list(make(batch_size=7).iter_steps()))
    with warnings.catch_warnings(action="error", category=UserWarning):
        fit(model := Theirs(gpt2(kind)), make(batch_size=1))
    assert (weights_of(model) - wanted).abs().max() < 1e-5


class Counter(Theirs):
    """Counts the tokens that it is really given."""

    tokens = 0

    def training_step(self, batch):
        self.tokens += real_tokens([[batch]])
        return super().training_step(batch)


@pytest.mark.parametrize(("stages", "skips"), list(product([None, WHOLE], [(), [(1, 3), (4, 5)]])))
def test_tokens_seen_over_restarts(stages, skips):
    write_jsonl(Path("b.jsonl"), TEXTS[::-1][:30])
    options = OPTIONS | {"chunking": PerDocument(), "split": (1, 0)}
    options |= {"stages": stages, "skip_steps": skips, "on_data_change": "restart"}
    tokens, resume = 0, None
    for path, size, stop in [("a", 2, 2), ("a", 3, 3), ("b", 1, 5), ("b", 4, 6)]:
        data, model = TextFilesDM(f"{path}.jsonl", batch_size=size, **options), Counter(Bigram())
        fit(model, data, resume=resume, max_steps=stop).save_checkpoint(resume := "last.ckpt")
        tokens += model.tokens
        assert model.tokens
        assert data.tokens_seen == tokens


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        self.rows = []

    def log_hyperparams(self, *_):
        pass

    @rank_zero_only
    def log_metrics(self, metrics, step):
        self.rows.append(metrics)


def log_a_mixture():
    sources = {name: text(split=(0.8, 0.2), chunking=BestFit()) for name in "ab"}
    stages = [Stage(256, 128), Stage(128, weights={"a": 0, "b": 1})]
    data = MixtureDM(sources, {"a": 3, "b": 1}, stages=stages, batch_size=1, **OPTIONS)
    fit(Ours(Bigram()), data, 2, logger=(logger := Rows()), log_every_n_steps=1)
    fresh = MixtureDM(sources, {"a": 3, "b": 1}, stages=stages, batch_size=4, **OPTIONS)
    steps = list(fresh.iter_steps(rank=0, world_size=1))
    return (
        logger.rows,
        [real_tokens(steps[:n]) for n in (1, 2, 3)],
        len(data.train_dataset.sources["a"]),
    )


def test_a_loss_and_its_tokens_are_logged_together():
    rows, tokens, source_rows = run_ranks(log_a_mixture, 2)[0]
    trained = [row for row in rows if "train/loss" in row]
    assert [row["data/tokens_seen"] for row in trained] == tokens
    assert [row["data/stage"] for row in trained] == [0, 0, 1]
    assert [row["data/tokens_seen"] for row in rows if "val/loss" in row] == tokens[1:]
    last = trained[-1]
    assert [last[f"data/{name}/passes"] * source_rows for name in "ab"] == pytest.approx([6, 6])
    assert last["data/a/tokens"] + last["data/b/tokens"] == tokens[-1] < 12 * 32
