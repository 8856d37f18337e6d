"""Planted passages go, however they are set, and other documents stay."""

import json
import random
import re
import string
import unicodedata
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest

from lm_datamodules import (
    ChatDM,
    Decontaminate,
    Exclude,
    MixtureDM,
    Slice,
    TextFilesDM,
    TokenFilesDM,
)
from lm_datamodules.cli.main import main
from lm_datamodules.evaluation import scan

from support import write_jsonl
from support.proxy import Proxy
from support.tokenizers import small_tokenizer

OPTIONS = {"tokenizer": "byte", "seq_len": 16, "batch_size": 1, "split": (1, 0)}
DISGUISES = [
    str.upper,
    lambda text: text.replace(" ", " \n\u00a0"),
    lambda text: re.sub(r"[^\w ]", "", text).replace(" ", "\u201d \u2014 "),
    lambda text: unicodedata.normalize("NFD", text.title()).replace("a", "\uff41"),
]
LATIN, RUSSIAN = string.ascii_lowercase + "éß", "абвгдежзийклмн"
CHINESE = [*map(chr, range(0x4E00, 0x4F00))]


def made_up(seed, count, words=20, letters=LATIN):
    rng = random.Random(seed)
    return [
        " ".join("".join(rng.choices(letters, k=5)) + rng.choice(["", ","]) for _ in range(words))
        for _ in range(count)
    ]


def corpus(texts, *filters, name="train.jsonl", **options):
    return TextFilesDM(write_jsonl(Path(name), texts), filters=filters, **OPTIONS | options)


def dropped(data, executor=None):
    mixture = data._mixture
    return list(mixture.filtering(mixture.stores("train"), executor).dropped())


def lines(data):
    return [int(record["place"].rpartition(":")[2]) - 1 for record in dropped(data)]


def planted(others, passages):
    pairs = enumerate(zip(others, passages, strict=False))
    return [f"{a[:40]} {DISGUISES[at % 4](b)} {a[40:]}" for at, (a, b) in pairs] + others[60:]


@pytest.mark.parametrize("family", ["byte", "gpt2"])
@pytest.mark.parametrize("letters", [LATIN, RUSSIAN, CHINESE], ids=["latin", "russian", "chinese"])
def test_disguised_passages_go_across_every_boundary(monkeypatch, family, letters):
    monkeypatch.setattr(scan, "_BLOCK", 997)
    monkeypatch.setattr(scan, "_SMALLEST_TASK", 5000)
    exam = made_up(1, 60, letters=letters)
    texts = planted(made_up(2, 120, letters=letters), [" ".join(t.split()[3:16]) for t in exam])
    tokenizer = family if family == "byte" else small_tokenizer()
    sought = Slice("exam", text=exam)
    data = corpus(texts, Decontaminate(sought), tokenizer=tokenizer)
    assert lines(data) == [*range(60)]
    assert data.overlap(sought)["exam"].matched == 0
    result = corpus(texts, tokenizer=tokenizer).overlap(sought)["exam"]
    assert result.fraction == pytest.approx(13 / 20, abs=0.03)
    for match in result.matches:
        assert match.text.strip("\ufffd") in exam[match.document]
        assert match.place.endswith(f"train.jsonl:{match.document + 1}")


def test_real_text(shared):
    import datasets

    wiki = (shared / "files/wiki.test.raw").read_text()
    paragraphs = [line for line in wiki.splitlines() if len(line) > 500][::15][:60]
    normal = [re.sub(r" ([,.;:)'])", r"\1", re.sub(" @(.)@ ", r"\1", p)) for p in paragraphs]
    web = datasets.load_dataset(str(shared / "hub/NeelNanda/c4-10k"), split="train")["text"]
    options = {"tokenizer": "openai-community/gpt2"}
    sought = Decontaminate({"name": "wikitext", "repo": shared / "hub/Salesforce/wikitext"})
    gone = lines(corpus(planted(list(web), [p[:200] for p in normal]), sought, **options))
    assert gone[:60] == [*range(60)]
    assert len(gone[60:]) <= 0.01 * (len(web) - 60)
    data = corpus(normal[:30], name="normal.jsonl", **options)
    assert data.overlap(Slice("raw", text=paragraphs[:30]))["raw"].fraction == 1


def test_short_questions_count_whole_and_documents_stay_apart():
    long, other = made_up(1, 2, 13)
    question = "Which gas do green plants take from the air?"
    exam = [question, "Is it raining?", long, other[:40], other[40:]]
    Path("exam.jsonl").write_text("".join(json.dumps({"q": text}) + "\n" for text in exam))
    texts = [f"Quiz: {question.upper()} CO2", question[:-5], exam[1], long[:40], long[40:]]
    texts += [other[1:-2], long.replace(" ", "." * 3000)]
    data = corpus(texts, Decontaminate(Slice("exam", path="exam.jsonl", text_column="q")))
    assert lines(data) == [0, 6]
    assert re.fullmatch(rf"exam \(.*exam.jsonl:1\): {question[:-1]}", dropped(data)[0]["matched"])
    with pytest.raises(ValueError, match=r"Slice\('exam.jsonl', path='exam.jsonl', text_column="):
        dropped(corpus(texts, Decontaminate("exam.jsonl")))


@pytest.mark.parametrize("count", [90, 400])
def test_a_licence_stays_and_a_much_copied_passage_goes(count):
    licence, passage = made_up(1, 2)
    texts = [f"{licence} {text} {passage * (at < 40)}" for at, text in enumerate(made_up(2, count))]
    sought = Slice("exam", text=[f"{licence} {text}" for text in [passage, *made_up(3, 50)]])
    assert lines(corpus(texts, Decontaminate(sought))) == [*range(40)]


def test_only_kept_documents_are_counted_for_any_workers(monkeypatch):
    monkeypatch.setattr(scan, "_SMALLEST_TASK", 1000)
    (passage,) = made_up(1, 1)
    texts = [passage] * 150 + made_up(2, 20) + [passage * 200]
    filters = Exclude("train.jsonl:1-148"), Decontaminate(Slice("exam", text=passage))
    assert lines(data := corpus(texts, *filters))[148:] == [148, 149, 170]
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        assert dropped(corpus(texts, *filters, cache_dir="other"), pool) == dropped(data)


def test_held_out_text_of_another_source_from_yaml(capsys):
    first, second = made_up(1, 10), made_up(2, 10)
    write_jsonl(Path("val.jsonl"), [second[4].upper()])
    a = corpus(first, name="a.jsonl", val_path="val.jsonl", split=None)
    data = MixtureDM({"a": a, "b": corpus(second)}, filters=[Decontaminate("val")])
    assert [(r["source"], r["matched"][:5]) for r in dropped(data)] == [("b", "val/a")]
    filters = [
        {"class_path": "lm_datamodules.Decontaminate", "init_args": {"texts": ["val.jsonl"]}}
    ]
    arguments = OPTIONS | {"path": "train.jsonl", "filters": filters}
    config = {"data": {"class_path": "TextFilesDM", "init_args": arguments}}
    Path("run.yaml").write_text(json.dumps(config))
    main(["inspect", "--config", "run.yaml"])
    assert "Decontaminate dropped 1 document" in "".join(capsys.readouterr())


def test_of_conversations_the_answers_are_sought():
    prompt, *answers = made_up(1, 6)

    def chats(name, texts):
        turns = ([("user", prompt), ("assistant", text)] for text in texts)
        records = ({"messages": [{"role": r, "content": c} for r, c in one]} for one in turns)
        Path(name).write_text("\n".join(map(json.dumps, records)))
        return name

    tokenizer = small_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    train, val = chats("a.jsonl", answers), chats("b.jsonl", [answers[2].upper()])
    data = ChatDM(train, val_path=val, tokenizer=tokenizer, filters=[Decontaminate("val")])
    assert lines(data) == [2]


def test_ids_at_a_url():
    Path("files").mkdir()
    for name, ids in {"a": np.arange(1, 501), "b": np.r_[210:223, 310:322, 600:626]}.items():
        ids.astype(np.uint16).tofile(f"files/{name}.ds")
        np.r_[50 : len(ids) : 50, len(ids)].astype("<u8").tofile(f"files/{name}.ds.index")
    with Proxy(Path("files").absolute()) as server:
        train, val = (f"{server.url}/{name}.ds" for name in "ab")
        options = {"dtype": "uint16", "seq_len": 8}
        data = TokenFilesDM(train, val_path=val, filters=[Decontaminate("val")], **options)
        (record,) = dropped(data)
    assert record["matched"].endswith(str([*range(210, 223)]))


@pytest.mark.parametrize("seed", range(3))
def test_against_a_plain_search(monkeypatch, seed):
    monkeypatch.setattr(scan, "_BLOCK", 101)
    monkeypatch.setattr(scan, "_SMALLEST_TASK", 700)
    rng = random.Random(seed)
    pool = "".join(rng.choices("abé1", k=3000))
    exam, texts = (
        [pool[rng.randrange(2900) :][: rng.randint(25, 100)] for _ in range(60)] for _ in range(2)
    )
    passages = {t[at : at + 65] for t in exam if len(t) >= 30 for at in range(max(1, len(t) - 64))}
    wanted = [at for at, text in enumerate(texts) if any(p in text for p in passages)]
    texts = ["".join(c + rng.choice(["", "", " ", "…"]) for c in text.upper()) for text in texts]
    assert lines(corpus(texts, Decontaminate(Slice("exam", text=exam)))) == wanted != []


def test_copies_are_counted_however_they_are_set():
    (passage,) = made_up(1, 1)
    texts = [passage, *made_up(2, 3), *(disguise(passage) for disguise in DISGUISES)]
    data = corpus(texts, Exclude("train.jsonl:1"))
    (match,) = data.overlap(Slice("exam", text=passage))["exam"].matches
    assert (match.text, match.occurrences) == (passage.rstrip(","), 4)
    assert match.place.endswith(f"train.jsonl:{match.document + 1}")
    assert match.document >= 4


def test_a_slice_is_saved_with_the_arguments():
    exam = made_up(1, 3)
    data = corpus([exam[0], *made_up(2, 3)], Decontaminate([Slice("exam", text=exam)]))
    assert lines(TextFilesDM(**json.loads(json.dumps(data.hparams)))) == [0]
