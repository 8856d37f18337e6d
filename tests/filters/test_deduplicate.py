"""Deduplicate, against true Jaccard similarities worked out with sets."""

import gzip
import json
import random
import tracemalloc
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, LocalCluster

from lm_datamodules import ChatDM, Deduplicate, Exclude, MixtureDM, TextFilesDM, TokenFilesDM
from lm_datamodules.evaluation import scan
from lm_datamodules.filters import signatures

from support import write_jsonl
from support.commands import refusal, run, write_config

RNG = random.Random(0)
WORDS = ["".join(RNG.choices("etaoinshrdlucmfwyp", k=RNG.randint(2, 8))) for _ in range(5000)]


def made_up(count, words=(60, 300), seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(*words))) for _ in range(count)]


def edited(text, share=0.0, rng=RNG, space=" "):
    """With that share of its words replaced, and at least one."""
    words = text.split(" ") if space else list(text)
    for at in rng.sample(range(len(words)), max(1, round(share * len(words)))):
        words[at] = rng.choice(WORDS) if space else chr(rng.randrange(0x4E00, 0x9000))
    return space.join(words)


def corpus(texts, name="a", **options):
    path = write_jsonl(Path(f"{name}.jsonl"), texts)
    return TextFilesDM(path, **{"tokenizer": "byte", "split": (1, 0), "seq_len": 8} | options)


def dropped(data):
    """The place of each dropped document, and that of its match."""
    filtering = data._mixture.filtering(data._mixture.stores("train"), None)
    records = (r for r in filtering.dropped() if r["filter"] == "Deduplicate")
    return {Path(r["place"]).name: Path(r["matched"]).name for r in records}


def matches(data):
    """The same for one file, by lines that count from 0."""
    pairs = ([int(place.split(":")[1]) - 1 for place in pair] for pair in dropped(data).items())
    return dict(pairs)


def similarities(texts, space):
    """Of each text to each other that shares a run: five words, or eight Chinese characters."""
    n, holders = 5 if space else 8, defaultdict(list)
    units = [tuple(text.split()) if space else text for text in texts]
    runs = [{own[at : at + n] for at in range(max(1, len(own) - n + 1))} for own in units]
    for number, own in enumerate(runs):
        for one in own:
            holders[one].append(number)
    shared = [
        Counter(j for one in own for j in holders[one] if j != i) for i, own in enumerate(runs)
    ]
    return [
        {j: count / (len(own) + len(runs[j]) - count) for j, count in counts.items()}
        for own, counts in zip(runs, shared, strict=True)
    ]


def check_planted_copies(texts, space=" ", **options):
    rng = random.Random(1)
    shares = [0.002, 0.004, 0.008, 0.1, 0.2] if space else [0.002, 0.004, 0.006, 0.07, 0.15]
    short = made_up(300, (1, 9), seed=1)
    texts = [*texts, *(edited(t, rng.choice(shares), rng, space) for t in texts), *texts[:20]]
    texts += [*short, *short[:30]]
    rng.shuffle(texts)
    texts += ["", ""]
    found = matches(corpus(texts, filters=[Deduplicate()], **options))
    true = similarities(texts, space)
    pairs = [
        (i, j) for i, own in enumerate(true) for j in own if j < i and own[j] >= 0.9 and texts[i]
    ]
    unlike = [i for i, own in enumerate(true) if max(own.values(), default=0) < 0.5]
    assert len(pairs) > 150
    assert len(unlike) > 400
    assert sum(i in found or j in found for i, j in pairs) >= 0.99 * len(pairs)
    assert sum(i in found for i in unlike) <= 0.001 * len(unlike)
    assert all(j < i and j not in found and true[i][j] > 0.5 for i, j in found.items())


@pytest.mark.parametrize("tokenizer", ["byte", "char"])
def test_planted_copies_in_made_up_text(tokenizer):
    check_planted_copies(made_up(400), tokenizer=tokenizer)


@pytest.mark.parametrize("tokenizer", ["openai-community/gpt2", "byte"])
def test_planted_copies_in_web_text(shared, tokenizer):
    files = sorted(shared.glob("hub/allenai/c4/en/*train*.json.gz"))
    lines = b"".join(gzip.decompress(file.read_bytes()) for file in files).splitlines()
    texts = [json.loads(line)["text"][:2500] for line in lines]
    check_planted_copies(texts, tokenizer=tokenizer)


@pytest.mark.parametrize("tokenizer", ["openai-community/gpt2", "byte", "char"])
def test_planted_copies_in_chinese(shared, tokenizer):
    text = "".join((shared / "files/sanguo_yanyi.txt").read_text(encoding="utf-8").split())
    texts = [text[at : at + 400] for at in range(0, 160_000, 400)]
    check_planted_copies(texts, "", tokenizer=tokenizer)


def test_a_threshold_of_one_is_exact_and_another_reuses_the_signatures(cache):
    a, b = made_up(2, (400, 400))
    texts = [a, edited(a), a, b, edited(b, 0.05), "x", "y", "x"]
    assert matches(corpus(texts, filters=[Deduplicate(1)])) == {2: 0, 7: 5}
    files = {file: file.stat().st_mtime_ns for file in cache.glob("signatures/*.bin")}
    for threshold, near in [(0.8, {1: 0}), (0.4, {1: 0, 4: 3})]:
        assert matches(corpus(texts, filters=[Deduplicate(threshold)])) == {2: 0, 7: 5} | near
    assert files == {file: file.stat().st_mtime_ns for file in cache.glob("signatures/*.bin")}
    run("cache", "--remove", "signatures")
    assert files
    assert not any(file.exists() for file in files)


@pytest.mark.parametrize("threshold", [0, 80, "0.8", True, float("nan")])
def test_a_bad_threshold_is_refused(threshold):
    with pytest.raises(ValueError, match=r"threshold=.* is not valid"):
        Deduplicate(threshold)


def test_a_chain_of_edits_keeps_a_document_every_so_often():
    (text,) = made_up(1, (3000, 3000))
    texts = [" ".join(text.split()[at : at + 300]) for at in range(0, 2700, 10)]
    found, true = matches(corpus(texts, filters=[Deduplicate()])), similarities(texts, " ")
    kept = [i for i in range(len(texts)) if i not in found]
    assert all(j in kept and true[i][j] > 0.65 for i, j in found.items())
    assert all(true[i].get(j, 0) < 0.9 for i in kept for j in kept)


def test_a_document_that_was_dropped_earlier_is_no_match():
    (text,) = made_up(1, (300, 300))
    data = corpus([text, text, edited(text)], filters=[Exclude(["a.jsonl:1"]), Deduplicate()])
    assert matches(data) == {2: 1}


def test_the_first_source_keeps_a_shared_document_whatever_marks_its_ends():
    a, b, c = made_up(3, (300, 300))
    sources = {
        "web": corpus([a, b, "Hi"], "web", add_bos=True),
        "books": corpus([c, edited(b), "Hi", "Ho"], "books", add_eos=False),
    }
    found = dropped(MixtureDM(sources, filters=[Deduplicate()]))
    assert found == {"books.jsonl:2": "web.jsonl:2 (web)", "books.jsonl:3": "web.jsonl:3 (web)"}


def test_the_result_is_the_same_however_the_work_is_divided(tmp_path, monkeypatch):
    texts = made_up(40, (200, 300))
    texts += [*map(edited, texts[:20]), *texts[10:30], *made_up(1, (9000, 9000)) * 2]
    expected = {40 + i: i for i in range(20)} | {60 + i: 10 + i for i in range(20)} | {81: 80}
    assert matches(corpus(texts, filters=[Deduplicate()])) == expected
    monkeypatch.setattr(scan, "_SMALLEST_TASK", 20_000)
    monkeypatch.setattr(signatures, "_FEWEST_IN_A_FILE", 7)
    monkeypatch.setattr(signatures, "_REQUEST", 5000)
    monkeypatch.setattr(signatures, "_BLOCK", 3000)
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        for name, executor in {"a": ThreadPoolExecutor(3), "b": client.get_executor()}.items():
            data = corpus(texts, filters=[Deduplicate()], cache_dir=tmp_path / name)
            data.prepare_data(executor)
            assert len(list(tmp_path.glob(f"{name}/signatures/*.bin"))) > 10
            assert matches(data) == expected


TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>\n{% endif %}"
)


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_a_shared_system_prompt_or_answer_makes_no_chats_alike(train_on):
    system, essay, other = made_up(3, (600, 600))
    questions, (sorry, *answers) = made_up(12, (8, 12), 1), made_up(7, (20, 20), 2)
    turns = [(system, *pair) for pair in zip(questions, answers + [sorry] * 6, strict=True)]
    turns += [
        turns[0],
        ("Be kind.", questions[0], essay),
        ("Be kind.", edited(questions[0]), essay),
    ]
    turns += [(system * 2, questions[1], other), (system * 2, questions[1], edited(other))]
    roles = ("system", "user", "assistant")
    chats = [[{"role": r, "content": c} for r, c in zip(roles, t, strict=True)] for t in turns]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats))
    options = {"tokenizer": "byte", "chat_template": TEMPLATE, "split": (1, 0), "seq_len": 16384}
    data = ChatDM("chats.jsonl", train_on=train_on, filters=[Deduplicate()], **options)
    assert matches(data) == {12: 0} | ({14: 13, 16: 15} if train_on == "assistant" else {})


def token_files(documents):
    """In datatrove's format, with no tokenizer."""
    np.concatenate(documents).astype("<u2").tofile("train.ds")
    np.cumsum([*map(len, documents)]).astype("<u8").tofile("train.ds.index")
    return TokenFilesDM(
        "train.ds", dtype="uint16", split=(1, 0), seq_len=4, filters=[Deduplicate()]
    )


def kept_tokens(data):
    store = data._mixture.dataset("train").by_source[""].store
    return store.read(0, len(store)).tolist()


def test_token_files_with_no_tokenizer():
    rng = np.random.default_rng(0)
    kept = [np.r_[1, rng.integers(3, 50_000, size), 2] for size in [300, *range(12), *range(1, 12)]]
    copies = [np.delete(kept[0], 100), kept[1], kept[1][:0], kept[5]]
    assert kept_tokens(token_files(kept[:9] + copies + kept[9:])) == np.concatenate(kept).tolist()


def test_huge_clusters_take_little_memory():
    rng = np.random.default_rng(0)
    documents = np.tile(rng.integers(0, 50_000, 60, np.uint16), (100_000, 1))
    documents[50_000:, -1] = rng.integers(0, 50_000, 50_000)
    data = token_files(documents)
    tracemalloc.start()
    kept = kept_tokens(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert kept == documents[0].tolist()
    assert peak < 200 * len(documents) + 30e6


def test_the_report(capsys):
    a, b, c, d, e = made_up(5, (300, 300))
    files = {
        "web": [a, b, a, edited(a)],
        "books": [c, b, edited(a), d],
        "val": [e, b, edited(c), e],
    }
    for name, texts in files.items():
        write_jsonl(Path(f"{name}.jsonl"), texts)
    source = "{class_path: TextFilesDM, init_args: {path: %s.jsonl, %s}}"
    web, books = source % ("web", "val_path: val.jsonl"), source % ("books", "split: [1, 0]")
    arguments = f"sources: {{web: {web}, books: {books}}}, tokenizer: byte, seq_len: 8"
    config = write_config(f"{{class_path: MixtureDM, init_args: {{{arguments}}}}}")
    run("inspect", config, "--duplicates")
    lines = capsys.readouterr().out.splitlines()
    shares = "1 exact (25.0%) and 1 near (25.0%) of 4 documents"
    heads = ["train, source web", "  of web", "train, source books", "  of web"]
    assert [line.split(", with")[0] for line in lines[1:6]] == [
        f"{head}: {shares}" for head in [*heads, "val, source web, in training"]
    ]
    assert [line.strip() for line in lines[7:]] == [
        "4 documents: web.jsonl:1 (web), web.jsonl:3 (web), web.jsonl:4 (web), "
        "books.jsonl:3 (books)",
        "2 documents: web.jsonl:2 (web), books.jsonl:2 (books)",
    ]
    assert "Leave --step" in refusal(capsys, "inspect", config, "--duplicates", "--step=1")
