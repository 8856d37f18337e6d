"""ChatDM on the spine: its inputs, its rows, and all that it shares with text."""

import json
import os
import random
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from lm_datamodules import (
    BestFit,
    CausalLM,
    ChatDM,
    MixtureDM,
    Packed,
    PerDocument,
    Sliding,
    Stage,
    TextFilesDM,
    TokenFilesDM,
)
from lm_datamodules.errors import UserError

from support import quiet_trainer, sentences
from support.commands import logged, refusal, run, write_config
from support.processes import run_ranks
from support.training import Recorder

TEMPLATE = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}${% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
END, PAD = ord("$"), 256
FORMAT_2 = Path(__file__).parents[1] / "format_2"


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


def chats(count, seed=0):
    rng = random.Random(seed)
    return [
        chat(*[f"{n}{'q' * rng.randrange(14)}", "a" * rng.randint(1, 4)] * rng.randint(1, 2))
        for n in range(count)
    ]


CHATS = chats(40)


def reference(record):
    """The ids and the labels, from which the first token's is missing."""
    ids, labels = [], []
    for message in record["messages"]:
        header, body = [*f"<{message['role'][0]}>".encode()], [*message["content"].encode(), END]
        ids += header + body
        labels += [-100] * 3 + (body if message["role"] == "assistant" else [-100] * len(body))
    return ids, labels[1:]


EXPECTED = [*map(reference, CHATS)]


def data_of(path=CHATS, **options):
    defaults = {"tokenizer": "byte", "chat_template": TEMPLATE, "seq_len": 64}
    return ChatDM(path, **defaults | {"split": None if "val_path" in options else (1, 0)} | options)


def conversations(rows):
    real = [(row, row["attention_mask"] == 1) for row in rows]
    return [(row["input_ids"][at].tolist(), row["labels"][at][1:].tolist()) for row, at in real]


def write(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def tiny_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = LlamaConfig(vocab_size=260, num_attention_heads=2, initializer_range=0.5, **sizes)
    config.use_cache = False
    return LlamaForCausalLM(config).eval()


@torch.no_grad()
def loss_alone(model, ids, labels):
    logits = model(torch.tensor([ids])).logits[0, :-1]
    return float(torch.nn.functional.cross_entropy(logits, torch.tensor(labels), reduction="sum"))


def targets(labels):
    return sum(label != -100 for label in labels)


def test_every_kind_of_input_gives_the_same_rows(tmp_path):
    from datasets import Dataset, DatasetDict

    dataset = Dataset.from_list(CHATS)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    (tmp_path / "a.json").write_text(json.dumps(CHATS))
    (repo := tmp_path / "repo").mkdir()
    (repo / "README.md").write_text("---\nlicense: mit\n---\n")
    write(repo / "train.jsonl", CHATS), write(repo / "test.jsonl", CHATS[:3])
    halves = [write("1.jsonl", CHATS[:9]), write("2.jsonl", CHATS[9:])]
    files = [tmp_path / name for name in ("a.parquet", "a.json", "saved", "repo")]
    objects = [CHATS, iter(CHATS), dataset, dataset.to_iterable_dataset()]
    for given in [*objects, DatasetDict(train=dataset), *files, halves, "*.jsonl"]:
        assert conversations(data_of(given).train_dataset) == EXPECTED, given
    assert conversations(data_of(repo, split=None).test_dataset) == EXPECTED[:3]
    both = data_of(".", val_path="1.jsonl", test_path=CHATS[:2])
    assert conversations(both.train_dataset) == EXPECTED[9:]
    assert conversations(both.val_dataset) == EXPECTED[:9]
    assert conversations(both.test_dataset) == EXPECTED[:2]
    first, rest = (Dataset.from_list(part).to_iterable_dataset() for part in (CHATS[:4], CHATS[4:]))
    keyed = data_of(rest, val_path=first, cache_key="v1")
    assert (len(keyed.train_dataset), len(keyed.val_dataset)) == (36, 4)


def test_a_url(s3):
    url = s3.put(Path(write("chats.jsonl", CHATS)), "chats.jsonl")
    assert conversations(data_of(url).train_dataset) == EXPECTED


def test_a_hub_name_with_a_transform(hub):
    def as_chat(record):
        return chat("Tell", record["text"][:9].strip() or "-")

    data = data_of("roneneldan/TinyStories", transform=as_chat, split=None, max_train_tokens=99)
    assert data.decode(data.train_dataset[0]["input_ids"]).startswith("<u>Tell")


def test_a_list_is_cached_by_its_content(cache):
    for records in (CHATS, chats(40), chats(40, seed=1)):
        assert conversations(data_of(records).train_dataset) == [*map(reference, records)]
    assert len([*cache.glob("tokens/*/manifest.json")]) == 2


@pytest.mark.parametrize("split_by", ["document", "position"])
def test_splits_share_out_whole_conversations(split_by):
    data = data_of(split=(0.5, 0.25, 0.25), split_by=split_by)
    parts = [*map(conversations, (data.train_dataset, data.val_dataset, data.test_dataset))]
    assert all(parts)
    assert sorted(one for part in parts for one in part) == sorted(EXPECTED)


def test_mistakes_are_named():
    with pytest.raises(UserError, match=r"bad\.jsonl, line 2"):
        data_of(write("bad.jsonl", [CHATS[0], {"what": 1}])).setup()
    with pytest.raises(UserError, match="no train conversation in path"):
        data_of([]).setup()
    with pytest.raises(UserError, match="no such file"):
        data_of("chats.jsonl").setup()
    with pytest.raises(UserError, match="40 dropped as too long.*seq_len"):
        data_of(seq_len=4).setup()
    with pytest.raises(UserError, match="max_train_tokens"):
        data_of(max_train_tokens=3).setup()
    with pytest.raises(UserError, match='Pass "byte"'):
        data_of(tokenizer="char").setup()
    with pytest.raises(UserError, match="train_on"):
        data_of(train_on="user")
    with pytest.raises(UserError, match="add_eos"):
        data_of(add_eos=False)


def test_the_summary_counts_what_became_of_each_record(tmp_path):
    records = [chat("q", "a"), chat("q", "a", "q", "a" * 70), chat("q" * 70, "a"), {"what": 1}]
    data = data_of(records, on_bad_record="skip")
    data.export(tmp_path / "export")
    for one in (data, TokenFilesDM(tmp_path / "export")):
        assert conversations(one.train_dataset) == [reference(records[0])] * 2
        assert one.train_dataset.summary().startswith("2 conversations, 20 tokens, 2 rows (20.0% ")
        assert "1 cut to fit, 1 dropped as too long, 1 skipped as bad" in str(one)


@pytest.mark.parametrize("writes_it", [True, False])
def test_the_summary_counts_reasoning_that_the_template_leaves_out(writes_it):
    records = [chat("q", "a"), chat("q", "a", "q", "a"), chat("q", "a", "q", "a" * 70)]
    for record in records:
        record["messages"][1]["reasoning_content"] = "so"
    reasoning = "{% if loop.last %}{{ m.reasoning_content }}{% endif %}" * writes_it
    template = TEMPLATE.replace("{{ m.content }}", reasoning + "{{ m.content }}")
    summary = data_of(records, chat_template=template).train_dataset.summary()
    lost = "" if writes_it else ", 2 without their reasoning, which the chat template leaves out"
    assert summary.endswith(f"1 cut to fit{lost})")


@pytest.mark.parametrize("limit_by", ["first", "sample"])
def test_limits_keep_conversations_whole(limit_by):
    data = data_of(max_train_tokens=300, limit_by=limit_by)
    kept = conversations(data.train_dataset)
    assert all(one in EXPECTED for one in kept)
    assert 300 - 64 < sum(len(ids) for ids, _ in kept) <= 300
    assert (kept == EXPECTED[: len(kept)]) == (limit_by == "first")
    assert "trained" not in str(data)


def test_packing_fills_rows_and_keeps_each_conversations_loss():
    many = data_of(chats(1500), chunking=BestFit(), seq_len=256).train_dataset
    assert sum(len(reference(one)[0]) for one in chats(1500)) >= 0.99 * 256 * len(many)
    model, seen = tiny_model(), []
    rows = data_of(CHATS[:12], chunking=BestFit(), seq_len=128).train_dataset
    batch = rows.batch(range(len(rows)))
    with torch.no_grad():
        logits = model(**batch).logits[:, :-1].transpose(1, 2)
    losses = torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:], reduction="none")
    for row, ids in enumerate(batch["input_ids"].tolist()):
        starts = (batch["position_ids"][row] == 0).nonzero().ravel().tolist()
        for start, stop in zip(starts, [*starts[1:], 128], strict=True):
            if ids[start] != PAD:
                labels = batch["labels"][row, start + 1 : stop].tolist()
                seen.append((ids[start:stop], labels))
                packed = float(losses[row, start:stop].sum())
                assert packed == pytest.approx(loss_alone(model, *seen[-1]), rel=1e-4)
    assert sorted(seen) == sorted(EXPECTED[:12])


LOPSIDED = [chat("q" * (20 + n), "a") for n in range(12)]


@pytest.mark.parametrize("batch_format", ["hf", "xy"])
@pytest.mark.parametrize(
    "chunking",
    [
        *(PerDocument(), BestFit(), Sliding(1), Sliding(20), Packed(), Packed(keep_tail=True)),
        *(Packed(random_offset=True), Packed(isolate_documents=True)),
    ],
    ids=str,
)
def test_no_row_is_without_a_label(chunking, batch_format, tmp_path):
    records = [*LOPSIDED, chat("q", "a")]
    data_of(records).export(tmp_path / "export")
    options = {"chunking": chunking, "batch_format": batch_format, "batch_size": 1}
    for data in (
        data_of(records, seq_len=32, **options),
        TokenFilesDM(tmp_path / "export", seq_len=16, **options),
    ):
        for batch in islice(data.iter_batches(), 3 * len(data.train_dataset)):
            labels = batch["labels"][0, 1:] if batch_format == "hf" else batch[1][0]
            assert set() < set(labels.tolist()) - {-100} <= {ord("a"), END}


def test_sliding_keeps_every_window_that_has_a_label():
    ids = [id_ for one in LOPSIDED for id_ in reference(one)[0]]
    labels = [label for one in LOPSIDED for label in (-100, *reference(one)[1])]
    data_of(LOPSIDED).export("export")
    rows = TokenFilesDM("export", seq_len=16, chunking=Sliding()).train_dataset
    windows = [(ids[at : at + 16], labels[at + 1 : at + 16]) for at in range(len(ids) - 15)]
    assert conversations(rows) == [window for window in windows if targets(window[1])]


def test_xy_holds_one_more_token():
    ids, labels = EXPECTED[0]
    x, y = data_of(CHATS[:1], batch_format="xy", seq_len=len(ids) - 1).train_dataset[0]
    assert (x.tolist(), y.tolist()) == (ids[:-1], labels)


def test_a_mixture_with_text_leaves_the_conversations_alone():
    path = write("text.jsonl", [{"text": text} for text in sentences(60)])
    sources = {"chat": data_of(), "text": TextFilesDM(path, split=(1, 0))}
    options = {"tokenizer": "byte", "seq_len": 64, "batch_size": 4, "add_eos": True}
    mixture = MixtureDM(sources, [1, 1], add_bos=True, **options)
    rows = [
        {key: batch[key][row] for key in ("input_ids", "labels", "attention_mask")}
        for batch in islice(mixture.iter_batches(), 6)
        for row in range(4)
    ]
    texts = [one for one in conversations(rows) if one not in EXPECTED]
    chat_tokens = sum(int(row["attention_mask"].sum()) for row in rows) - 64 * len(texts)
    assert 64 * len(texts) == pytest.approx(chat_tokens, abs=2 * 64)
    assert all(len(ids) == 64 and labels == ids[1:] for ids, labels in texts)


def test_stages_weigh_a_step_by_its_labels():
    stages = [Stage(512, 256), Stage(256, 128)]
    data = data_of(chunking=BestFit(), batch_size=2, token_weighted=True, stages=stages)
    steps = list(data.iter_steps())
    assert [len(step) for step in steps] == [2, 2, 1, 1]
    for step in steps:
        labels = torch.cat([batch["labels"][:, 1:] for batch in step]).ravel().tolist()
        assert set(labels) == {-100, ord("a"), END}
        assert {batch["num_items_in_batch"] for batch in step} == {targets(labels) / len(step)}


def test_a_fit_resumes_on_the_data_or_its_export():
    def fit(data, steps, **options):
        model = Recorder(lambda batch: batch["labels"].tolist())
        (trainer := quiet_trainer(max_steps=steps)).fit(model, data, **options)
        return trainer, model.seen

    path = write("chats.jsonl", CHATS)
    whole = fit(data_of(path), 8)[1]
    fit(data_of(path), 3)[0].save_checkpoint("a.ckpt")
    assert fit(ChatDM.load_from_checkpoint("a.ckpt"), 8, ckpt_path="a.ckpt")[1] == whole[3:]
    data_of(path).export("export")
    (resumed := TokenFilesDM("export")).load_state_dict(torch.load("a.ckpt")["ChatDM"])
    assert next(resumed.iter_batches())["labels"].tolist() == whole[3][1]
    with pytest.raises(UserError, match="tokens"):
        fit(data_of(path, train_on="all"), 8, ckpt_path="a.ckpt")


@pytest.mark.parametrize("is_cached", [False, True], ids=["direct", "copied"])
def test_an_executor_an_export_and_verify(is_cached, cache, capsys):
    data = data_of([write(f"{n}.jsonl", CHATS[n : n + 20]) for n in (0, 20)])
    with (
        ThreadPoolExecutor(2)
        if is_cached
        else ProcessPoolExecutor(1, get_context("spawn")) as executor
    ):
        if is_cached:
            data.prepare_data(executor)
        data.export("export", executor=executor)
    assert any(cache.glob("tokens/*/manifest.json")) == is_cached
    assert conversations(TokenFilesDM("export").train_dataset) == EXPECTED
    halves = TokenFilesDM("export", split=(0.5, 0.5))
    assert conversations(halves.val_dataset) == EXPECTED[20:]
    run("verify", "export")
    shard = max(Path("export").glob("tokens/*/*.tokens"), key=os.path.getsize)
    content = bytearray(shard.read_bytes())
    content[-40] ^= 1
    shard.write_bytes(content)
    assert "1 file failed" in refusal(capsys, "verify", "export")
    with pytest.raises(UserError, match="no place for the loss mask"):
        data.export("other", format="nanogpt")


@pytest.mark.parametrize("chunking", [None, BestFit()], ids=str)
def test_validation_loss_is_the_mean_over_labels(chunking):
    model, held_out = tiny_model(), EXPECTED[:7]
    total = sum(loss_alone(model, *one) for one in held_out)
    data = data_of(val_path=CHATS[:7], batch_size=3, chunking=chunking)
    [metrics] = quiet_trainer().validate(CausalLM(model), data, verbose=False)
    count = sum(targets(labels) for _, labels in held_out)
    assert metrics["val/loss"] == pytest.approx(total / count, rel=1e-4)


class Plain(CausalLM):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit_and_validate(ranks, chunking):
    sizes = {"batch_size": 6 // ranks, "eval_batch_size": 2}
    data = data_of(val_path=CHATS[:7], chunking=chunking, **sizes)
    trainer = quiet_trainer(devices=ranks, max_epochs=1, precision="64-true")
    trainer.fit(model := Plain(tiny_model().train()), data)
    weights = torch.cat([weight.ravel() for weight in model.parameters()]).tolist()
    return [trainer.global_step, trainer.callback_metrics["val/loss"].item(), *weights]


def with_each_chunking(ranks):
    return [fit_and_validate(ranks, chunking) for chunking in (None, BestFit())]


def test_three_ranks_end_with_the_weights_and_loss_of_one():
    alone = with_each_chunking(1)
    assert all(steps >= 2 for steps, *_ in alone)
    for found in run_ranks(with_each_chunking, 3, 3):
        assert found == [pytest.approx(one, abs=1e-6) for one in alone]


def test_yaml_fits_and_inspect_marks_the_trained_tokens(capsys):
    Path("chat.jinja").write_text(TEMPLATE)
    path = write("chats.jsonl", [chat("hi", "yo")] * 4)
    arguments = f"path: {path}, val_path: {path}, tokenizer: byte, chat_template: chat.jinja"
    arguments += ", template_kwargs: {unused: 1}, seq_len: 32, batch_size: 2"
    config = write_config(f"{{class_path: ChatDM, init_args: {{{arguments}}}}}")
    run("fit", config)
    assert len(logged("train/loss")) == 2
    capsys.readouterr()
    run("inspect", config)
    output = capsys.readouterr().out
    assert "Trained: 12 of 48 tokens (25.0%)" in output
    assert "\n            | <u>hi$<a>\n    trained | yo$\n" in output


def pinned(folder):
    """The data of a run that began under the first defaults."""
    records = [chat("hi", "yo"), chat("1+1", "2", "2+2", "4" * 70)]
    next((today := data_of(records, batch_size=1)).iter_batches())
    state = today.state_dict()
    state["order"]["edition"] = 1
    (data := data_of(records, batch_size=1, cache_dir=folder)).load_state_dict(state)
    return data


def test_format_2_is_still_written_and_opened(tmp_path):
    def files(folder):
        [manifest] = folder.glob("tokens/*/manifest.json")
        shards = {p.relative_to(folder): p.read_bytes() for p in folder.glob("tokens/*/*.bin")}
        return json.loads(manifest.read_text()) | {"digest": None}, shards

    pinned(tmp_path / "new").setup()
    (new, new_shards), (stored, stored_shards) = files(tmp_path / "new"), files(FORMAT_2 / "cache")
    # A later release may add keys to a shard's record, but changes none.
    pairs = zip(new["shards"], stored["shards"], strict=True)
    new["shards"] = [{key: shard[key] for key in known} for shard, known in pairs]
    assert (new, new_shards) == (stored, stored_shards)
    shutil.copytree(FORMAT_2 / "cache", old := tmp_path / "old")
    [manifest] = old.glob("tokens/*/manifest.json")
    assert json.loads(manifest.read_text())["format"] == 2
    written = manifest.stat().st_mtime_ns
    kept = [reference(chat("hi", "yo")), reference(chat("1+1", "2"))]
    assert conversations(pinned(old).train_dataset) == kept
    assert manifest.stat().st_mtime_ns == written


@pytest.mark.parametrize("name", ["alpaca", "messages", "sharegpt_tools"])
def test_real_files(shared, name):
    # Some of the messages are labelled as bad answers, and the stock template has no tools.
    options = {
        "messages": {"on_bad_record": "skip"},
        "sharegpt_tools": {"chat_template": shared / "chat/templates/qwen2_5.jinja"},
    }
    path, tokenizer = shared / f"chat/files/{name}.json", "HuggingFaceTB/SmolLM2-135M-Instruct"
    data = ChatDM(path, tokenizer=tokenizer, **options.get(name, {}))
    assert len(data.train_dataset) > len(data.val_dataset) > 0
    for row in data.train_dataset:
        trained = data.decode(row["labels"])
        assert trained.rstrip().endswith("<|im_end|>")
        assert "<|im_start|>" not in trained
