"""`CausalLM` trains on the loss that the model itself would return."""

import pytest
import torch
from lightning import LightningModule
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

from lm_datamodules import CausalLM, PerDocument, TextFilesDM
from lm_datamodules.errors import UserError

from support import quiet_trainer, sentences, write_jsonl
from support.processes import run_ranks

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 257}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}


class Penalized(LlamaForCausalLM):
    def forward(self, input_ids, **options):
        output = super().forward(input_ids, **options)
        if output.loss is not None:
            output.loss = output.loss + output.logits.square().mean()
        return output


def smoothed(logits, labels, **_):
    return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.5)


def network(kind="mixtral", coefficient=10.0):
    torch.manual_seed(0)
    if kind == "subclass":
        return Penalized(AutoConfig.for_model("llama", **SIZES, **HEADS))
    if kind == "smoothed":
        model = LlamaForCausalLM(AutoConfig.for_model("llama", **SIZES, **HEADS))
        model.loss_function = smoothed
        return model
    routers = {"output_router_logits": True, "router_aux_loss_coef": coefficient}
    config = AutoConfig.for_model("mixtral", **SIZES, **HEADS, **routers)
    model = AutoModelForCausalLM.from_config(config)
    if kind == "lora":
        peft = pytest.importorskip("peft")
        lora = peft.LoraConfig(target_modules=["v_proj"], task_type="CAUSAL_LM")
        return peft.get_peft_model(model, lora)
    return model


class Plain(LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Ours(CausalLM):
    configure_optimizers = Plain.configure_optimizers


def trained(module, path, data, **options):
    data = TextFilesDM(path, tokenizer="byte", seq_len=64, batch_size=2, split=(1, 0), **data)
    quiet_trainer(max_steps=2, limit_val_batches=0, **options).fit(module, data)
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", sentences(40))


@pytest.mark.parametrize("kind", ["mixtral", "lora", "subclass"])
@pytest.mark.parametrize("data", [{}, {"chunking": PerDocument(), "token_weighted": True}])
def test_the_weights_are_those_of_the_models_own_loss(kind, data, path):
    ours, plain = (
        trained(wrap(network(kind)), path, data, accumulate_grad_batches=2)
        for wrap in (Ours, Plain)
    )
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)


def test_a_loss_function_of_the_users_own(path):
    ours, plain = (trained(wrap(network("smoothed")), path, {}) for wrap in (Ours, Plain))
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("batch_format", ["hf", "xy"])
def test_the_routers_coefficient_counts(batch_format, path):
    data = {"batch_format": batch_format}
    none, some = (trained(Ours(network(coefficient=c)), path, data) for c in (0.0, 10.0))
    assert (none - some).abs().max() > 0.01


def on_two_ranks(path):
    options = {"devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2}
    ours, plain = (trained(wrap(network()), path, {}, **options) for wrap in (Ours, Plain))
    return (ours - plain).abs().max().item()


def test_two_ranks(path):
    assert max(run_ranks(on_two_ranks, 2, path)) < 1e-4


def test_uneven_batches_are_refused_where_the_strategy_accumulates(path):
    class Accumulating(SingleDeviceStrategy):
        handles_gradient_accumulation = True

    def run(**data):
        options = {"strategy": Accumulating(), "accumulate_grad_batches": 2}
        return trained(CausalLM(network()), path, data, **options)

    assert run().isfinite().all()
    with pytest.raises(UserError, match="token_weighted=True"):
        run(chunking=PerDocument(), token_weighted=False)
