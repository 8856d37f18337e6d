"""From a base model to a folder that Transformers chats with, and the score on held-out chats."""

import csv
import json
import os
import pickle
from pathlib import Path

import pytest
import torch
import yaml
from lightning import Callback
from lightning.pytorch.loggers import CSVLogger
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, LlamaConfig

from lm_datamodules import (
    BestFit,
    CausalLM,
    ChatDM,
    MixtureDM,
    Packed,
    PerplexityCallback,
    PromptDM,
    Slice,
    TextFilesDM,
    TokenFilesDM,
    evaluate_perplexity,
    load_slice,
)
from lm_datamodules.errors import UserError

from support import quiet_trainer, sentences, stream_of, write_jsonl
from support.commands import QUIET, logged, refusal, run
from support.processes import run_ranks
from support.strategies import CpuFSDP
from support.tokenizers import backend, small_tokenizer
from support.training import Recorder

EXAMPLES = Path(__file__).parents[2] / "examples"
CHATML, ADDED = EXAMPLES / "chatml.jinja", ["<|im_start|>", "<|im_end|>"]
# The last has more tokens than Transformers generates by default.
ANSWERS = {"fox?": "runs", "dog?": "sleeps over", "count?": "ABCDEFGHIJKLMNOPQRSTUVW"}
IDS = torch.tensor([[5, 300, 7, 9]])


def chat(*texts):
    roles = ("user", "assistant") * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


def chats(**options):
    lines = sentences(28)
    records = [chat(*lines[at : at + 2 + 2 * (at % 8 == 0)]) for at in range(0, 28, 4)]
    defaults = {"chat_template": CHATML, "special_tokens": ADDED, "seq_len": 128, "batch_size": 2}
    return ChatDM(records, val_path=records, **defaults | options)


def base_model(folder, is_tied=False):
    tokenizer = small_tokenizer("llama3")
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=128,
        tie_word_embeddings=is_tied,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(Path(folder).absolute())


def test_the_folder_answers_and_stops():
    records = [chat(*pair) for pair in ANSWERS.items()]
    Path("toy.jsonl").write_text("\n".join(map(json.dumps, records * 40)))
    Path("quiet.yaml").write_text(yaml.safe_dump({"trainer": QUIET | {"max_epochs": 2}}))
    run(
        *("fit", f"--config={EXAMPLES / 'base_to_chat.yaml'}", "--config=quiet.yaml"),
        *(f"--model.model={base_model('base')}", "--model.lr=1e-2", "--data.seq_len=64"),
        *("--data.path=toy.jsonl", "--data.val_path=toy.jsonl", "--data.split=null"),
        *(f"--data.chat_template={CHATML}", "--data.max_eval_tokens=100"),
    )
    before, _, after = logged("perplexity/held-out")
    assert before > 100
    assert after < 1.2
    assert logged("perplexity/held-out/kl")[0] == 0
    run("save", "checkpoints/last.ckpt", "out")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained("out"),
        AutoTokenizer.from_pretrained("out"),
    )
    for question, answer in ANSWERS.items():
        messages = chat(question)["messages"]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        new = model.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(new) == f"{answer}<|im_end|>"
    assert tokenizer.eos_token == "</s>"
    assert tokenizer.encode("a fox") == small_tokenizer("llama3").encode("a fox")


def plain_sums(model, rows, reference=None):
    """Each row's summed loss and KL, and its number of labels."""
    sums = []
    for row in rows:
        ids, labels = row["input_ids"][None], row["labels"][1:]
        with torch.no_grad():
            ours, theirs = (
                m(ids)[0, :-1][labels >= 0].log_softmax(-1) for m in (model, reference or model)
            )
        loss = -ours.gather(1, labels[labels >= 0, None]).sum()
        sums.append([loss, (theirs.exp() * (theirs - ours)).sum(), len(ours)])
    return torch.tensor(sums, dtype=torch.float64)


def mixed_scores(base, text, ranks):
    sources = {"chat": chats(), "text": TextFilesDM(text, val_path=text)}
    data = MixtureDM(sources, tokenizer=base, seq_len=128, batch_size=2)
    model, reference = (CausalLM(base, vocab_size=data.vocab_size).eval() for _ in range(2))
    reference.model.lm_head.weight.data *= 3
    scores = PerplexityCallback(Slice("held", split="val"), 128, batch_size=2, reference=reference)
    trainer = quiet_trainer(
        devices=ranks, strategy="ddp" if ranks > 1 else "auto", callbacks=[scores]
    )
    trainer.validate(model, datamodule=data, verbose=False)
    sums = {
        f"held/{n}": plain_sums(model, d, reference) for n, d in data.val_dataset.sources.items()
    }
    sums["held"] = torch.cat([*sums.values()])
    assert scores.results.keys() == sums.keys()
    for name, rows in sums.items():
        result, (loss, kl, count) = scores.results[name], rows.sum(0).tolist()
        assert (result.tokens, result.windows) == (count, len(rows))
        assert (result.loss, result.kl) == pytest.approx((loss / count, kl / count), rel=1e-4)
        assert trainer.callback_metrics[f"perplexity/{name}"].item() == pytest.approx(
            result.perplexity
        )
        assert result.reference_result.loss == pytest.approx(result.loss - result.loss_difference)
        assert result.loss_interval[0] < result.loss < result.loss_interval[1]
    each = [one.loss * one.tokens for one in scores.results["held/chat"].by_document]
    assert each == pytest.approx(sums["held/chat"][:, 0].tolist(), rel=1e-5)
    return scores.results["held"].loss_interval


def test_held_out_chats_score_as_in_a_plain_loop(tmp_path):
    arguments = base_model(tmp_path / "base"), write_jsonl(tmp_path / "a.jsonl", sentences(40))
    alone = mixed_scores(*arguments, 1)
    assert run_ranks(mixed_scores, 2, *arguments, 2) == [pytest.approx(alone)] * 2


def test_a_conversation_is_scored_whole_whatever_the_rows_and_windows():
    data = chats(tokenizer=base_model("base"))
    model = CausalLM("base", vocab_size=data.vocab_size).eval()
    sums, tokenizer = plain_sums(model, data.val_dataset), AutoTokenizer.from_pretrained("base")
    with pytest.raises(UserError, match="with special_tokens=, not"):
        evaluate_perplexity(model, tokenizer, Slice("held", data=data, split="val"))
    tokenizer.add_tokens(ADDED, special_tokens=True)
    for options in ({"chunking": BestFit()}, {"chunking": Packed()}, {"batch_format": "xy"}):
        held = Slice("held", data=chats(tokenizer="base", **options), split="val")
        result = evaluate_perplexity(model, tokenizer, held, 8, max_windows=3)["held"]
        assert result.loss == pytest.approx(float(sums[:3, 0].sum() / sums[:3, 2].sum()))
    with pytest.raises(UserError, match="lacks the targets"):
        load_slice(held, tokenizer)
    with pytest.raises(UserError, match="vocab_size=data.vocab_size"):
        evaluate_perplexity(model, tokenizer, held, reference="base")
    text = Slice("text", text=sentences(9))
    assert evaluate_perplexity(model, tokenizer, text, 8, reference="base")["text"].kl < 0.01


@pytest.mark.parametrize("kind", ["byte", "char", "transformers", "json", "python"])
def test_added_tokens_are_whole_and_kept(kind):
    options = {"seq_len": 16, "split": (1, 0), "chunking": Packed(keep_tail=True), "add_bos": False}
    backend().save("tokenizer.json")
    given = {
        "transformers": small_tokenizer,
        "json": lambda: "tokenizer.json",
        "python": ByT5Tokenizer,
    }
    options |= {
        "tokenizer": given.get(kind, lambda: kind)(),
        "eos_token": "</s>" if kind == "json" else None,
    }
    path = write_jsonl(Path("a.jsonl"), ["a<|im_end|>b"])
    base, data = TextFilesDM(path, **options), TextFilesDM(path, special_tokens=ADDED, **options)
    wanted = [*base.encode("a"), base.vocab_size + 1, *base.encode("b"), stream_of(base)[-1]]
    assert (stream_of(data), data.vocab_size) == (wanted, base.vocab_size + 2)
    assert data.decode(wanted[1:2]) == "<|im_end|>"
    if kind == "python":
        return
    data.export("grown")
    base.export("plain")
    for again in (TokenFilesDM("grown"), TokenFilesDM("plain", special_tokens=ADDED)):
        assert again.encode("a<|im_end|>b") == wanted[:-1]
    assert stream_of(again) == stream_of(base)
    model = CausalLM(
        {"model_type": "gpt2", "n_layer": 1, "n_head": 1, "n_embd": 8}, vocab_size=base.vocab_size
    )
    data.batch_size = 1
    quiet_trainer(max_steps=1).fit(model, datamodule=data)
    model.save_pretrained("out")
    saved = AutoTokenizer.from_pretrained("out")
    assert [*saved.encode("a<|im_end|>b"), saved.eos_token_id] == wanted


def test_tokens_that_are_there_change_no_cache_key(cache, text_file):
    for added in (None, [], ["</s>"]):
        TextFilesDM(text_file, tokenizer=small_tokenizer(), special_tokens=added).prepare_data()
    assert len([*cache.rglob("manifest.json")]) == 1


def test_refusals():
    with pytest.raises(UserError, match=r'special_tokens=\["<.im_start.>", "<.im_end.>"\]'):
        chats(tokenizer="byte", special_tokens=None).setup()
    with pytest.raises(UserError, match="Pass a list"):
        chats(special_tokens="<|im_end|>")
    own = Recorder()
    own.embedding = torch.nn.Embedding(257, 2)
    with pytest.raises(UserError, match="special_tokens= makes 259 tokens.*vocab_size=259"):
        quiet_trainer(max_steps=1).fit(own, datamodule=chats(tokenizer="byte", seq_len=512))


def adapted(base, how):
    torch.manual_seed(1)
    network, config = (
        AutoModelForCausalLM.from_pretrained(base),
        LoraConfig(r=2, task_type="CAUSAL_LM"),
    )
    if how == "inside":
        network.add_adapter(config)
    return CausalLM(get_peft_model(network, config) if how == "wrapped" else network, lr=0.01)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("how", [None, "wrapped", "inside"])
def test_new_rows_are_trained_resumed_and_saved(how, is_tied, capsys):
    base = base_model("base", is_tied)

    def fit(steps, ckpt_path=None):
        scores = PerplexityCallback(Slice("held", split="val"), max_windows=1, reference="start")
        logger = CSVLogger(".", name=None, version=f"{steps}{ckpt_path}")
        trainer = quiet_trainer(
            max_steps=steps, callbacks=[scores], limit_val_batches=0, logger=logger
        )
        trainer.fit(model := adapted(base, how), datamodule=chats(), ckpt_path=ckpt_path)
        trainer.save_checkpoint(f"{steps}.ckpt")
        with open(f"{logger.log_dir}/metrics.csv") as file:
            assert (float(next(csv.DictReader(file))["perplexity/held/kl"]) == 0) == (not ckpt_path)
        return model.eval()

    fit(1)
    model, size = fit(3), len(small_tokenizer("llama3"))
    ids = torch.tensor([[5, size, 7, size + 1]])
    wanted = model(ids)
    model.save_pretrained("own")
    run("save", "3.ckpt", "merged", "--merge")
    assert "not an empty folder" in refusal(capsys, "save", "3.ckpt", "merged")
    again = CausalLM.load_from_checkpoint("3.ckpt", model=adapted(base, how).model)
    for same in (fit(3, "1.ckpt"), CausalLM.load_from_checkpoint("3.ckpt"), again, CausalLM("own")):
        torch.testing.assert_close(same.eval()(ids), wanted)
    merged = AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(merged(ids).logits, wanted)
    assert merged.generation_config.eos_token_id == [size + 1, 2]
    start = CausalLM(base, vocab_size=size + 2).model
    for layer in ("model.embed_tokens.weight", "lm_head.weight"):
        has_moved = (merged.get_parameter(layer) != start.get_parameter(layer)).any(1)
        assert has_moved[size:].all()
        assert has_moved[:size].any() == (how is None)
    if how:
        assert not Path("own/model.safetensors").exists()
        torch.testing.assert_close(
            AutoPeftModelForCausalLM.from_pretrained("own")(ids).logits, wanted
        )
        quiet_trainer(max_steps=2).fit(more := CausalLM("own", lr=0.01), datamodule=chats())
        trained = [sum(w.numel() for w in m.parameters() if w.requires_grad) for m in (model, more)]
        assert trained[0] == trained[1]
        more.save_pretrained("more", merge=True)
        torch.testing.assert_close(CausalLM("more").eval()(ids), more.eval()(ids))


def test_a_model_remembers_its_added_tokens(text_file):
    def text(added):
        return TextFilesDM(text_file, tokenizer=base, special_tokens=added, seq_len=16)

    trainer, base = quiet_trainer(max_steps=1), base_model("base")
    trainer.fit(model := CausalLM(base), datamodule=text(ADDED))
    trainer.save_checkpoint("1.ckpt")
    with pytest.raises(UserError, match="in that order"):
        quiet_trainer(max_steps=2).fit(CausalLM(base), text(ADDED[::-1]), ckpt_path="1.ckpt")
    with pytest.raises(UserError, match="in that order"):
        quiet_trainer().validate(CausalLM.load_from_checkpoint("1.ckpt"), text(ADDED[::-1]))
    with pytest.raises(UserError, match="Start a new run"):
        quiet_trainer(max_steps=2).fit(CausalLM(base), text([*ADDED, "<x>"]), ckpt_path="1.ckpt")
    quiet_trainer(max_steps=1).fit(CausalLM.load_from_checkpoint("1.ckpt"), text([*ADDED, "<x>"]))
    sums = plain_sums(model.eval(), (data := chats(tokenizer=base)).val_dataset).sum(0)
    result = evaluate_perplexity(model, base, Slice("held", data=data, split="val"))["held"]
    assert result.loss == pytest.approx(float(sums[0] / sums[2]))


def test_a_model_that_was_given_only_the_loader_saves_its_tokenizer():
    data = chats(tokenizer=base_model("base"))
    model = CausalLM("base", vocab_size=data.vocab_size)
    quiet_trainer(max_steps=1).fit(model, data.train_dataloader())
    model.save_pretrained("out")
    saved = AutoTokenizer.from_pretrained("out")
    assert (saved.tokenize(ADDED[1]), saved.chat_template) == (ADDED[1:], CHATML.read_text())


def fit_sharded(base, how, folder):
    model = adapted(base, how)
    torch.manual_seed(int(os.environ["RANK"]))
    trainer = quiet_trainer(
        devices=2, strategy=CpuFSDP(state_dict_type="sharded"), max_steps=2, limit_val_batches=0
    )
    trainer.fit(model, datamodule=chats(batch_size=1))
    trainer.save_checkpoint(folder)
    with pytest.raises(UserError, match="lm-datamodules save"):
        model.save_pretrained("unused")
    with torch.no_grad():
        return trainer.strategy.model(IDS)


@pytest.mark.parametrize("how", [None, "wrapped"])
def test_a_sharded_checkpoint(how, tmp_path, capsys):
    folder = tmp_path / "sharded.ckpt"
    first, _ = run_ranks(
        fit_sharded, 2, base_model(tmp_path / "base", is_tied=not how), how, folder
    )
    run("save", folder, "out", "--merge")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("out")(IDS).logits, first)
    (folder / ".metadata").write_bytes(pickle.dumps(Callback()))
    assert "cannot be read" in refusal(capsys, "save", folder, "other")


@pytest.mark.parametrize("kind", [ChatDM, PromptDM])
def test_the_saved_template_has_the_variables_that_it_was_trained_with(kind):
    template = "\n{{ greeting }}{{ bos_token }}" + CHATML.read_text()
    options = {"chat_template": template, "template_kwargs": {"greeting": 'it\'s "me"\n'}}
    records = [chat(*pair) for pair in ANSWERS.items()]
    data = kind(records, split=(1, 0), special_tokens=ADDED, seq_len=128, batch_size=1, **options)
    quiet_trainer(fast_dev_run=True).fit(model := CausalLM(base_model("base")), datamodule=data)
    model.save_pretrained("out")
    saved = AutoTokenizer.from_pretrained("out").apply_chat_template(records[0]["messages"])
    trained = data.train_dataset[0]["input_ids"].tolist()
    assert saved["input_ids"][: len(trained)] == trained
