import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import LightningModule
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from lm_datamodules import CausalLM, PerplexityCallback, TextFilesDM
from lm_datamodules.errors import UserError
from lm_datamodules.evaluation.head import Projection, TiledModel
from lm_datamodules.model.models import evaluating

from support import quiet_trainer
from support.processes import run_ranks

VOCAB, WINDOW = 1300, 40
CPU = torch.device("cpu")


def network(model_type="llama", **options):
    """Its logits are as large as a trained model's, so that a cap bites."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    ids = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = AutoConfig.for_model(model_type, **sizes | heads | ids | options)
    model = AutoModelForCausalLM.from_config(config).eval()
    for weight in model.get_output_embeddings().parameters():
        nn.init.normal_(weight, std=2)
    return model


def batch(seed=0, rows=2, window=WINDOW):
    generator = torch.Generator().manual_seed(seed)
    inputs, targets = torch.randint(VOCAB, (2, rows, window), generator=generator)
    targets[0, : window // 2] = -100
    return inputs, targets


@torch.no_grad()
def reference(model, inputs, targets):
    output = model(inputs)
    logits = getattr(output, "logits", output).double()
    return cross_entropy(logits.transpose(1, 2), targets, reduction="none")


class WholeLogits(TorchDispatchMode):
    """Notices any tensor with a value for every position and token id."""

    seen = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.shape[-1:] == (VOCAB,):
            self.seen |= result.numel() >= WINDOW * VOCAB
        return result


def check(model, *, tiled, tolerance=1e-5):
    inputs, targets = batch()
    with evaluating(model, CPU), WholeLogits() as whole:
        losses = TiledModel(model).losses(inputs, targets)
    wanted = reference(model, inputs, targets)
    torch.testing.assert_close(losses.double(), wanted, rtol=tolerance, atol=tolerance)
    assert whole.seen is not tiled


class Changes(LightningModule):
    def __init__(self, change):
        super().__init__()
        self.network, self.change = network(), change

    def forward(self, input_ids):
        return self.change(self.network(input_ids).logits)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}),
        ("gpt_neox", {}),
        ("phi", {}),
        ("gemma2", {"final_logit_softcapping": 5.0}),
        ("cohere", {"logit_scale": 0.25}),
        ("granite", {"logits_scaling": 3.0}),
    ],
)
def test_biased_scaled_and_capped_heads_are_tiled(model_type, options):
    check(network(model_type, **options), tiled=True)


def scale_through_an_alias(logits):
    logits.float().contiguous().mul_(0.5)
    return logits


def scale_a_copy(logits):
    logits.clone().mul_(0.5)
    return logits


def lower_one_token(logits):
    logits[..., 3] -= 9
    return logits


@pytest.mark.parametrize(
    ("change", "tiled"),
    [
        (lambda x: 15 * torch.tanh(x.float() / 15), True),
        (lambda x: 30 * torch.sigmoid(x / torch.tensor(7.5)), True),
        (lambda x: x.clamp(max=4) + 1, True),
        (scale_through_an_alias, True),
        (scale_a_copy, True),
        (lower_one_token, False),
        (lambda x: x.div_(2) + torch.linspace(0, 3, VOCAB), False),
        (lambda x: x / x.std(-1, keepdim=True), False),
        (lambda x: x + x.tanh(), False),
        (lambda x: x.log_softmax(-1), False),
        (lambda x: torch.from_numpy(x.numpy() / 2), False),
        # A short check sees nothing wrong with the next two, and cannot run the last.
        (lambda x: x / 2 if x.shape[1] > 30 else x, True),
        (lambda x: x.cumsum(1) if x.shape[1] > 30 else x, False),
        (lambda x: x * torch.linspace(1, 2, WINDOW)[:, None], False),
    ],
)
def test_what_a_wrapper_does_to_the_logits_counts(change, tiled):
    check(Changes(change), tiled=tiled)


def test_tiles_that_disagree_with_the_model_are_not_used(monkeypatch):
    losses = Projection.losses
    monkeypatch.setattr(Projection, "losses", lambda *args: losses(*args) * 1.001)
    check(network(), tiled=False)


def test_a_plain_module_is_tiled():
    check(nn.Sequential(nn.Embedding(VOCAB, 8), nn.Linear(8, VOCAB)), tiled=True)


def test_hooks_on_the_head_count():
    def double_the_weight(head, args):
        head.weight.mul_(2)

    def restore_and_scale(head, args, logits):
        head.weight.div_(2)
        return logits / 3

    model = network()
    model.lm_head.register_forward_pre_hook(double_the_weight)
    model.lm_head.register_forward_hook(restore_and_scale)
    check(model, tiled=True)


@pytest.mark.parametrize(("target", "tiled"), [("q_proj", True), ("lm_head", False)])
def test_lora(target, tiled):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=[target], init_lora_weights=False
    )
    check(peft.get_peft_model(network(), config), tiled=tiled)


def test_a_head_with_its_own_arithmetic_is_left_alone():
    class Quantized(nn.Linear):
        def forward(self, hidden):
            return nn.functional.linear(hidden, (self.weight * 8).round() / 8)

    model = network()
    model.lm_head = Quantized(16, VOCAB)
    check(model, tiled=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_as_the_model_does(dtype):
    options = {"tiled": True, "tolerance": torch.finfo(dtype).eps}
    check(network("gemma2").to(dtype), **options)
    with torch.autocast("cpu", dtype):
        check(network("gemma2"), **options)


def test_a_bias_may_rule_out_whole_tiles():
    model = network("phi")
    model.lm_head.bias.data[:1100] = -torch.inf
    check(model, tiled=True)


def test_a_target_beyond_the_head_is_an_error():
    inputs, targets = batch()
    targets[1, 1] = VOCAB
    with torch.no_grad(), pytest.raises(UserError, match="only 1,300 ids"):
        TiledModel(network()).losses(inputs, targets)


@given(seed=st.integers(0, 99), rows=st.integers(1, 3), window=st.sampled_from([1, 2, 7, 1025]))
def test_any_shape_matches_the_reference_and_its_rows_alone(seed, rows, window):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(VOCAB, 8), nn.Linear(8, VOCAB))
    inputs, targets = batch(seed, rows, window)
    with torch.no_grad():
        losses_of = TiledModel(model).losses
        together = losses_of(inputs, targets)
        assert torch.equal(together[-1:], losses_of(inputs[-1:], targets[-1:]))
    torch.testing.assert_close(together, reference(model, inputs, targets).float())


@pytest.mark.usefixtures("hub")
def test_a_compiled_model_trains_the_same_with_no_more_graphs(text_file):
    def fit(callbacks):
        torch.compiler.reset()
        counter = CompileCounter()
        module = CausalLM(network(attention_dropout=0.5).train(), lr=0.01)
        module.model.compile(backend=counter)
        data = TextFilesDM(text_file, tokenizer="byte", seq_len=16, batch_size=2)
        trainer = quiet_trainer(max_steps=3, limit_val_batches=0, callbacks=callbacks)
        trainer.fit(module, datamodule=data)
        return counter.frame_count, torch.cat([w.flatten() for w in module.parameters()]).tolist()

    callback = PerplexityCallback("wikitext", 32, 2, every_n_steps=1)
    graphs, weights = fit([callback])
    assert graphs
    assert callback.results
    assert (graphs, weights) == fit([])


def score_in_parallel():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    whole, by_part, wrapped, split = (network("granite", logits_scaling=3.0) for _ in range(4))
    fully_shard(whole, mesh=mesh, reshard_after_forward=True)
    fully_shard(by_part.lm_head, mesh=mesh)
    fully_shard(by_part, mesh=mesh)
    wrapped.lm_head = FullyShardedDataParallel(wrapped.lm_head, device_id=CPU)
    parallelize_module(split.lm_head, mesh, ColwiseParallel(output_layouts=Replicate()))
    outer = FullyShardedDataParallel(network("granite", logits_scaling=3.0), device_id=CPU)
    with torch.no_grad():
        models = whole, by_part, wrapped, split, outer
        return [TiledModel(model).losses(*batch()) for model in models]


@pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch cannot shard on a CPU"
)
def test_sharded_and_tensor_parallel_heads():
    wanted = reference(network("granite", logits_scaling=3.0), *batch()).float()
    for rank in run_ranks(score_in_parallel, 2):
        torch.testing.assert_close(rank, [wanted] * 5, rtol=1e-5, atol=1e-5)
