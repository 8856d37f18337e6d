"""Rows that are rearranged to fill in the middle, against the same rows left to right."""

import random
import re
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning import seed_everything
from tokenizers import decoders

from lm_datamodules import (
    BestFit,
    CausalLM,
    FillInMiddle,
    MixtureDM,
    Packed,
    PerDocument,
    PromptDM,
    Stage,
    TextFilesDM,
    TokenFilesDM,
)
from lm_datamodules.cli.main import main

from support import quiet_trainer, sentences, write_jsonl
from support.tokenizers import small_tokenizer

MARKERS = PRE, MID, SUF = ["<fim_prefix>", "<fim_middle>", "<fim_suffix>"]
CHUNKINGS = [
    Packed(),
    Packed(isolate_documents=True, start_with_bos=True),
    BestFit(),
    PerDocument(),
]
# Each tokenizer has all of these characters, whole or as bytes.
ALPHABETS = {"gpt2": "the fox\n  é中文🙂ж", "llama2": "the fox é中文"}


def tokenizer_with(family="gpt2", markers=MARKERS):
    tokenizer = small_tokenizer(family, extra_special_tokens=list(markers))
    if family == "llama2":
        tokenizer.backend_tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    return tokenizer


def documents_in(ids, tokenizer):
    """A row's pieces, each with its EOS, and with no BOS."""
    ends = [at + 1 for at, id_ in enumerate(ids) if id_ == tokenizer.eos_token_id]
    return [range(a, b) for a, b in zip([0, *ends], [*ends, len(ids)], strict=True) if a < b]


def undone(ids, tokenizer):
    """The text of a rearranged piece from left to right."""
    pre, mid, suf = (ids.index(id_) for id_ in tokenizer.convert_tokens_to_ids(MARKERS))
    assert pre < suf < mid
    assert ids[-1] == tokenizer.eos_token_id
    parts = ids[pre + 1 : suf], ids[mid + 1 : -1], ids[suf + 1 : mid]
    return "".join(text_of(part, tokenizer) for part in parts)


def text_of(ids, tokenizer):
    if isinstance(tokenizer.backend_tokenizer.decoder, decoders.Metaspace):
        return "".join(tokenizer.convert_ids_to_tokens(ids)).replace("▁", " ")
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)


@pytest.mark.parametrize("family", ALPHABETS)
def test_every_piece_is_undone_to_its_text(family):
    tokenizer, counts = tokenizer_with(family), [0, 0]
    marker_ids = tokenizer.convert_tokens_to_ids(MARKERS)

    @settings(max_examples=20)
    @given(st.randoms(use_true_random=True), st.sampled_from(CHUNKINGS), st.booleans())
    def check(rng, chunking, has_stages):
        texts = [
            "t" + "".join(rng.choices(ALPHABETS[family], k=rng.randint(1, 90))) for _ in range(12)
        ]
        path = write_jsonl(Path(f"{rng.random()}.jsonl"), texts)
        options = {"tokenizer": tokenizer, "seq_len": 64, "batch_size": 2, "split": (1, 0)}
        if has_stages and chunking in (Packed(), BestFit()):
            options["stages"] = [Stage(96, 96, 32), Stage(2000, 128, 64)]
        plain = TextFilesDM(path, chunking=chunking, **options).iter_batches()
        data = TextFilesDM(path, chunking=chunking, infill=FillInMiddle(0.9), **options)
        for before, after in islice(zip(plain, data.iter_batches(), strict=True), 6):
            for key in before.keys() - {"input_ids", "labels"}:
                assert np.array_equal(before[key], after[key])
            assert (is_ignored := after["labels"] == -100).equal(before["labels"] == -100)
            assert after["labels"][~is_ignored].equal(after["input_ids"][~is_ignored])
            for old, new in zip(
                before["input_ids"].tolist(), after["input_ids"].tolist(), strict=True
            ):
                assert len({new.count(id_) for id_ in marker_ids}) == 1
                for piece in documents_in(new, tokenizer):
                    was, now = old[piece.start : piece.stop], new[piece.start : piece.stop]
                    counts[was != now] += 1
                    if was != now:
                        text = undone(now, tokenizer)
                        assert "\ufffd" not in text
                        assert text in text_of(was, tokenizer)

    check()
    assert counts[1] > 100


def test_the_layouts_rates_and_cuts():
    tokenizer = tokenizer_with()
    path = write_jsonl(Path("a.jsonl"), [" ".join(sentences(6, seed)) for seed in range(400)])
    options = {"tokenizer": tokenizer, "seq_len": 256, "chunking": PerDocument(), "shuffle": False}

    def rows(size=8, rank=0, ranks=1, spm_rate=0, **more):
        data = TextFilesDM(
            path, infill=FillInMiddle(0.5, spm_rate), batch_size=size, **options | more
        )
        batches = islice(data.iter_batches(rank=rank, world_size=ranks), 800 // size // ranks)
        return [data.decode(row) for batch in batches for row in batch["labels"]]

    both = rows(split=(1, 0))
    assert 0.45 < np.mean([PRE in row for row in both]) < 0.55
    # A short prefix may give way altogether.
    assert np.mean([row.startswith(PRE + SUF) for row in both if PRE in row]) < 0.3
    assert [row.startswith(PRE + SUF) for row in rows(spm_rate=1, split=(1, 0))] == [
        PRE in row for row in both
    ]
    assert not any(
        PRE in first and first == second for first, second in zip(both, both[400:], strict=False)
    )
    assert rows(1, 1, 2, split=(1, 0)) == both[1::2]
    assert rows(split=(1, 0), seed=1) != both
    data = TextFilesDM(path, infill=FillInMiddle(1), **options)
    assert np.mean([PRE in data.decode(row["labels"]) for row in data.train_dataset]) > 0.95
    assert not any(PRE in data.decode(row["labels"]) for row in data.val_dataset)


@pytest.mark.parametrize(
    "markers",
    [
        ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"],
        ["▁<PRE>", "▁<MID>", "▁<SUF>"],
        ["<｜fim▁begin｜>", "<｜fim▁end｜>", "<｜fim▁hole｜>"],
    ],
)
def test_token_files_in_a_mixture_with_each_spelling(markers):
    tokenizer = tokenizer_with(markers=markers)
    np.save("code.npy", np.array(tokenizer.encode("</s>".join(sentences(99))), np.uint16))
    sources = {
        "code": TokenFilesDM("code.npy", infill=FillInMiddle(1, 0)),
        "prose": TextFilesDM(write_jsonl(Path("a.jsonl"), sentences(99))),
    }
    data = MixtureDM(sources, tokenizer=tokenizer, seq_len=64, with_origin=True, split=(1, 0))
    batch, (pre, mid, suf) = next(data.iter_batches()), markers
    for source, row in zip(batch["source_index"], batch["input_ids"].tolist(), strict=True):
        found = "".join(t for t in tokenizer.convert_ids_to_tokens(row) if t in markers)
        assert re.fullmatch(f"({re.escape(pre + suf + mid)})+" if source == 0 else "", found)


def test_inspect_shows_the_rows_as_trained_and_a_restart_has_the_same(capsys):
    tokenizer_with().save_pretrained("tokenizer")
    path = write_jsonl(Path("a.jsonl"), sentences(99))
    options = {"tokenizer": "tokenizer", "seq_len": 32, "batch_size": 1}
    batches = (data := TextFilesDM(path, infill=FillInMiddle(1), **options)).iter_batches()
    next(batches)
    (resumed := TextFilesDM(path, infill=FillInMiddle(1), **options)).load_state_dict(
        data.state_dict()
    )
    (other := TextFilesDM(path, **options)).load_state_dict(data.state_dict())
    assert (row := next(batches)["labels"][0]).equal(next(resumed.iter_batches())["labels"][0])
    with pytest.raises(ValueError, match="FillInMiddle"):
        next(other.iter_batches())
    flags = [f"--data.{key}={value}" for key, value in (options | {"path": path}).items()]
    main(
        [
            "inspect",
            "--data=TextFilesDM",
            *flags,
            "--data.infill.rate=1",
            "--step=1",
            "--trainer.devices=1",
        ]
    )
    assert re.sub("⟦.*?⟧", "", capsys.readouterr().out).endswith(f"    {data.decode(row)}\n")


def test_an_export_and_a_checkpoint_keep_it(text_file):
    def data(markers=MARKERS):
        options = {"tokenizer": "byte", "seq_len": 32, "special_tokens": markers}
        return TextFilesDM(text_file, infill=FillInMiddle(1), **options)

    data().export("tokens")
    assert next(TokenFilesDM("tokens").iter_batches())["labels"].equal(
        next(data().iter_batches())["labels"]
    )
    model = CausalLM({"model_type": "gpt2", "n_layer": 1, "n_head": 1, "n_embd": 8}, vocab_size=260)
    (trainer := quiet_trainer(max_steps=1)).fit(model, trained := data())
    trainer.save_checkpoint("1.ckpt")
    again = TextFilesDM.load_from_checkpoint("1.ckpt")
    assert next(again.iter_batches())["labels"].equal(next(trained.iter_batches())["labels"])
    (swapped := data(MARKERS[::-1])).load_state_dict(trained.state_dict())
    with pytest.raises(ValueError, match="with the ids"):
        next(swapped.iter_batches())


def test_refusals(text_file):
    with pytest.raises(ValueError, match=re.escape(f"special_tokens={MARKERS}")):
        TextFilesDM(text_file, tokenizer="byte", infill=FillInMiddle()).setup()
    with pytest.raises(ValueError, match="conversations or prompts"):
        PromptDM(
            [("a", "b")], tokenizer=tokenizer_with(), infill=FillInMiddle(), split=(1, 0)
        ).setup()
    undecoded = small_tokenizer("llama2", extra_special_tokens=MARKERS)
    with pytest.raises(ValueError, match="does not decode to the text"):
        TextFilesDM(text_file, tokenizer=undecoded, infill=FillInMiddle()).setup()
    with pytest.raises(ValueError, match="rate=50 .* from 0 to 1"):
        FillInMiddle(50)


def test_a_model_learns_to_fill_in_the_middle():
    """A document repeats the letter in its brackets, which only its suffix can tell."""
    rng, tokenizer = random.Random(0), tokenizer_with()
    words = sorted({"".join(rng.choices("0123", k=3)) + rng.choice("BJKQ") for _ in range(2000)})
    rng.shuffle(words)
    held_out, trained = words[:20], words[20:]
    path = write_jsonl(Path("a.jsonl"), [f"###{w[:3]}[{w[3]}]{w[3]}" for w in trained])
    config = {"model_type": "llama", "hidden_size": 48, "intermediate_size": 96}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4}

    def filled(infill):
        seed_everything(0)
        options = {"seq_len": 24, "batch_size": 32, "split": (1, 0), "chunking": PerDocument()}
        data = TextFilesDM(path, tokenizer=tokenizer, infill=infill, **options)
        model = CausalLM(config, vocab_size=data.vocab_size, lr=1.5e-3)
        quiet_trainer(max_steps=400).fit(model, data)
        prompts = torch.tensor([data.encode(f"{PRE}{w[:3]}[{SUF}]{w[3]}{MID}") for w in held_out])
        answers = model.model.generate(prompts, max_new_tokens=2, do_sample=False)[:, -2:]
        return np.mean(
            [data.decode(a) == f"{w[3]}</s>" for a, w in zip(answers, held_out, strict=True)]
        )

    assert filled(FillInMiddle(1, 0)) >= 0.9
    assert filled(None) <= 0.5  # A guess is right one time in four.
