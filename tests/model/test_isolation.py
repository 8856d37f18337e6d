"""Isolated documents stay apart in the model, or the run is refused."""

import copy
import random
from itertools import pairwise

import pytest
import torch
from lightning import LightningModule
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM
from transformers import modeling_flash_attention_utils as flash_utils

from lm_datamodules import BestFit, CausalLM, MixtureDM, Packed, TextFilesDM
from lm_datamodules.errors import UserError
from lm_datamodules.loading.batches import flash_guards
from lm_datamodules.model.isolation import keep_documents_apart

from support import quiet_trainer, sentences, write_jsonl
from support.processes import run_ranks
from support.strategies import CpuFSDP

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 257}
OWN_SIZES = {
    "llama": {"intermediate_size": 32, "initializer_range": 0.5},
    "mixtral": {"intermediate_size": 32, "num_key_value_heads": 2, "initializer_range": 0.5},
    "gpt2": {"initializer_range": 0.5},
}


def network(kind="llama"):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES, **OWN_SIZES.get(kind, {}))
    return AutoModelForCausalLM.from_config(config)


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", sentences(60))


def data_of(path, **options):
    defaults = {"seq_len": 96, "batch_size": 3, "chunking": BestFit(), "val_path": path}
    return TextFilesDM(path, tokenizer="byte", **defaults | options)


def plain_attention(q, k, v, causal=False, softmax_scale=None):
    heads_first = (part.transpose(-3, -2) for part in (q, k, v))
    causal = causal and q.shape[-3] > 1  # A lone query is the last one.
    output = scaled_dot_product_attention(*heads_first, is_causal=causal, scale=softmax_scale)
    return output.transpose(-3, -2)


def plain_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    assert cu_seqlens_q.dtype == torch.int32
    assert torch.equal(cu_seqlens_q, cu_seqlens_k)
    assert min(max_seqlen_q, max_seqlen_k) >= cu_seqlens_q.diff().max()
    pieces = [slice(*ends) for ends in pairwise(cu_seqlens_q.tolist())]
    return torch.cat([plain_attention(q[at], k[at], v[at], **options) for at in pieces])


@pytest.fixture
def to_flash(monkeypatch):
    """Switches a model to Transformers' FlashAttention path, with plain attention for kernels."""
    for name, kernel in {
        "_loaded_implementation": "flash_attention_2",
        "_flash_fn": plain_attention,
        "_flash_varlen_fn": plain_varlen,
        "_process_flash_kwargs_fn": flash_utils._lazy_define_process_function(plain_varlen),
    }.items():
        monkeypatch.setattr(flash_utils, name, kernel)
    flash_guards.clear()

    def switch(model):
        model.config._attn_implementation = "flash_attention_2"
        return model

    return switch


class Own(LightningModule):
    """A user's module with no forward."""

    def __init__(self, model, **xy_options):
        super().__init__()
        self.model, self.xy_options, self.losses = model.train(), xy_options, []

    def loss(self, batch):
        if isinstance(batch, dict):
            return self.model(**batch).loss
        logits = self.model(batch[0], position_ids=batch[2], **self.xy_options).logits
        return cross_entropy(logits.flatten(0, 1), batch[1].flatten())

    def training_step(self, batch):
        self.losses.append((loss := self.loss(batch)).item())
        return loss

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Strict(Own):
    def forward(self, input_ids, labels, position_ids, use_cache, num_items_in_batch):
        return self.model(input_ids, labels=labels, position_ids=position_ids, use_cache=use_cache)

    def loss(self, batch):
        return self(**batch).loss


def fit(module, data, **options):
    trainer = quiet_trainer(**{"max_steps": 2, "limit_val_batches": 0} | options)
    trainer.fit(module, data)
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])


@pytest.mark.parametrize(
    ("wrap", "batch_format"),
    [
        (Own, "hf"),
        (Strict, "hf"),
        (lambda model: Own(model, use_cache=False), "xy"),
        (CausalLM, "hf"),
        (CausalLM, "xy"),
    ],
)
def test_flash_trains_as_sdpa_does(path, to_flash, wrap, batch_format):
    def after_training(model):
        fit(wrap(model), data_of(path, batch_format=batch_format))
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    expected = after_training(network())
    torch.testing.assert_close(after_training(to_flash(network())), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_plain_loop_is_refused_and_has_a_right_way(path, to_flash, kind):
    sdpa, flash = network(kind).double().eval(), to_flash(network(kind)).double().eval()
    batches = data_of(path, chunking=Packed(isolate_documents=True)).iter_batches()
    with pytest.raises(ValueError, match="keep_documents_apart"):
        next(batches)
    keep_documents_apart(flash)
    batch = next(data_of(path, chunking=Packed(isolate_documents=True)).iter_batches())
    assert set(batch) == {"input_ids", "labels", "position_ids", "use_cache", "num_items_in_batch"}
    # PEFT calls forward itself, and so passes by the model's hooks.
    for call in (flash, flash.forward, copy.deepcopy(flash)):
        torch.testing.assert_close(call(**batch).logits, sdpa(**batch).logits, atol=1e-3, rtol=0)
    prompts = {"input_ids": batch["input_ids"][:, :5], "max_new_tokens": 3, "pad_token_id": 256}
    assert torch.equal(flash.generate(**prompts), sdpa.generate(**prompts))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_probe_tells_leaks_from_rounding(dtype):
    for kind in ("llama", "gpt2", "mixtral"):
        keep_documents_apart(network(kind).to(dtype))
    for kind in ("bloom", "mpt", "mamba", "rwkv"):
        with pytest.raises(UserError, match=f"(?i){kind}ForCausalLM lets them leak"):
            keep_documents_apart(network(kind).to(dtype))


@pytest.mark.parametrize("stage", ["fit", "validate", "test"])
@pytest.mark.parametrize("wrap", [Own, Strict, CausalLM])
def test_a_leak_stops_a_run_before_its_first_step(path, wrap, stage):
    module = wrap(network("bloom"))
    with pytest.raises(UserError, match=r"BloomForCausalLM.*BestFit\(isolate_documents=False\)"):
        getattr(quiet_trainer(max_steps=1), stage)(module, datamodule=data_of(path))
    assert not getattr(module, "losses", None)


def test_a_leak_is_found_in_a_mixture_in_evaluation_rows_and_in_bare_loaders(path):
    mixture = MixtureDM({"a": data_of(path, chunking=Packed()), "b": data_of(path)})
    for data in (mixture, data_of(path, chunking=Packed(), eval_chunking=BestFit())):
        with pytest.raises(UserError, match="leak"):
            fit(Own(network("bloom")), data)
    batches = DataLoader([data_of(path).train_dataset.batch([0, 1])], batch_size=None)
    with pytest.raises(UserError, match="leak"):
        quiet_trainer().predict(CausalLM(network("bloom")), batches)


def test_a_step_that_undoes_the_isolation_is_refused_before_the_weights_change(path):
    fit(Own(network(), use_cache=False), data_of(path, batch_format="xy"))
    mask = torch.ones(3, 96)
    for options, fault in [({}, "its cache on"), ({"attention_mask": mask}, "an attention_mask")]:
        wrong = Own(network(), **options)
        with pytest.raises(UserError, match=f"Own calls its model with {fault}"):
            fit(wrong, data_of(path, batch_format="xy"))
        assert all(map(torch.equal, wrong.parameters(), network().parameters()))
        assert not any(part._forward_pre_hooks for part in wrong.modules())


@pytest.mark.parametrize("takes", [lambda rows, _: rows == 1, lambda _, width: width % 32 == 0])
def test_a_kernel_that_refuses_the_first_probe_is_measured_in_another_shape(path, takes):
    def check_shape(embedding, args):
        if not takes(*args[0].shape):
            raise ValueError("the kernel does not take this shape")

    apart, leaking = network(), network("bloom")
    for model in (apart, leaking):
        model.get_input_embeddings().register_forward_pre_hook(check_shape)
    assert fit(Own(apart), data_of(path, batch_size=1)).isfinite().all()
    with pytest.raises(UserError, match="lets them leak"):
        fit(Own(leaking), data_of(path, batch_size=1))


def test_a_diverged_model_does_not_end_its_run(path):
    model = network()
    model.lm_head.weight.data.fill_(torch.nan)
    fit(module := Own(model), data_of(path))
    assert len(module.losses) == 2


class Running(nn.Module):
    """Sums what came before, and changes all that a forward can."""

    def __init__(self):
        super().__init__()
        self.table, self.dropout = nn.Embedding(257, 4), nn.Dropout().eval()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls += 1 + random.random()
        return self.table(ids).cumsum(1) + torch.rand(())


def test_a_plain_module_is_measured_and_left_as_it_was():
    model = Running()
    python_state, torch_state = random.getstate(), torch.get_rng_state()
    with pytest.raises(UserError, match="Running lets them leak"):
        keep_documents_apart(model)
    assert random.getstate() == python_state
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert (model.training, model.dropout.training) == (True, False)
    assert (model.calls, model.table.weight.grad) == (0, None)


def test_a_module_that_cannot_be_measured_is_refused():
    class Masked(Running):
        def forward(self, ids, mask=None):
            return super().forward(ids)

    with pytest.raises(
        UserError, match="Masked keeps them apart could not be measured.*PerDocument"
    ):
        keep_documents_apart(Masked())


class WithSpareForward(LightningModule):
    def __init__(self, model, step):
        super().__init__()
        self.model, self.step = model, step

    def forward(self, input_ids, position_ids=None):
        return self.model(input_ids, position_ids=position_ids).logits

    def training_step(self, batch, batch_idx):
        return self.step(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_a_forward_that_leaks_is_refused_only_if_the_step_does_as_it_does(path):
    def direct(module, batch):
        return module.model(**batch).loss

    def through_forward(module, batch):
        return module(batch["input_ids"], batch["position_ids"]).mean()

    trainer = quiet_trainer(max_steps=2)
    trainer.fit(WithSpareForward(network(), direct), data_of(path))
    assert trainer.global_step == 2
    for kind, step in (("llama", through_forward), ("bloom", direct)):
        trainer = quiet_trainer(max_steps=2)
        with pytest.raises(UserError, match="lets them leak"):
            trainer.fit(WithSpareForward(network(kind), step), data_of(path))
        assert trainer.global_step == 0


def test_a_network_that_names_its_positions_otherwise_is_not_said_to_leak():
    class Inner(Running):
        def forward(self, ids, positions=None):
            return super().forward(ids) if positions is None else self.table(ids)

    class ForInference(WithSpareForward):
        def forward(self, ids):
            return self.model(ids)

    with pytest.raises(UserError, match="could not be measured"):
        keep_documents_apart(ForInference(Inner(), None))


class Sharded(Own):
    def configure_model(self):
        for part in (*self.model.model.layers, self.model):
            fully_shard(part)


def losses_under(strategy, path):
    def losses(data, kind="llama"):
        module = (Sharded if strategy == "fully_shard" else Own)(network(kind))
        made = {"fsdp": CpuFSDP(), "ddp": "ddp", "fully_shard": ModelParallelStrategy(2, 1)}[
            strategy
        ]
        options = {"max_steps": 3, "limit_val_batches": 0, "use_distributed_sampler": False}
        quiet_trainer(devices=2, strategy=made, **options).fit(module, data)
        return module.losses

    measured = losses(data_of(path))
    if strategy != "fully_shard":
        with pytest.raises(UserError, match="BloomForCausalLM"):
            losses(data_of(path), "bloom")
    # A bare loader is not measured.
    return measured, losses(data_of(path).train_dataloader())


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "fully_shard"])
def test_the_probe_changes_nothing_on_two_ranks(path, strategy):
    for measured, unmeasured in run_ranks(losses_under, 2, strategy, path):
        assert measured == unmeasured


def test_the_probe_changes_nothing_under_autocast(path):
    def weights(data):
        return fit(Own(network("gpt2")), data, precision="bf16-mixed")

    assert torch.equal(weights(data_of(path)), weights(data_of(path).train_dataloader()))


def test_best_fit_without_isolation_has_the_same_rows(path):
    data = data_of(path, chunking=BestFit(isolate_documents=False))
    rows = range(len(data.train_dataset))
    batch, isolated = data.train_dataset.batch(rows), data_of(path).train_dataset.batch(rows)
    assert set(batch) == {"input_ids", "labels", "attention_mask"}
    assert torch.equal(batch["input_ids"], isolated["input_ids"])
    is_real = batch["attention_mask"] == 1
    assert is_real.sum() == sum(len(text.encode()) + 1 for text in sentences(60))
    assert torch.equal(batch["labels"], batch["input_ids"].masked_fill(~is_real, -100))
    assert fit(CausalLM(network("bloom")), data).isfinite().all()
