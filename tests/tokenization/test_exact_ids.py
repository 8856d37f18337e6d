"""The stored ids are those of `tokenizer(text, add_special_tokens=False)`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from lm_datamodules import Packed, TextFilesDM
from lm_datamodules.tokenization import load_tokenizer

from support import sentences, stream_of, write_jsonl
from support.tokenizers import FAMILIES, backend, small_tokenizer

BITS = [*" \n\t\r\u00a0\u2028\x85\x1c\x04aB1.。中😀'", "  ", "e\u0301", " the", "fox", "'s", "<s>"]
awkward_text = st.lists(st.sampled_from(BITS), max_size=40).map("".join)


def stored(path, tokenizer, **options):
    defaults = {"split": (1, 0), "add_bos": False, "add_eos": False, "seq_len": 4096}
    chunking = Packed(keep_tail=True)
    return stream_of(
        TextFilesDM(path, tokenizer=tokenizer, chunking=chunking, **defaults | options)
    )


def plainly(tokenizer, texts):
    rows = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    return [id_ for row in rows for id_ in row]


@pytest.mark.parametrize("family", FAMILIES)
def test_awkward_text_and_every_cut_of_it(family):
    original = small_tokenizer(family)
    ours = load_tokenizer(original)
    assert (ours.cut_points is None) == (family == "crossing")

    @given(st.lists(awkward_text, min_size=1, max_size=20))
    def check(texts):
        assert ours.encode_batch(texts).ids.tolist() == plainly(original, texts)
        text = "".join(texts)
        cuts = [cut.start() for cut in ours.cut_points.finditer(text)] if ours.cut_points else []
        pieces = [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        assert plainly(original, pieces) == plainly(original, [text])

    check()


@pytest.mark.parametrize("family", ["neox", "llama2", "crossing", "unigram"])
def test_a_document_of_over_a_megabyte(tmp_path, family):
    text = "\n  ".join(sentences(30_000))
    (tmp_path / "long.txt").write_text(text, encoding="utf-8")
    tokenizer = small_tokenizer(family)
    assert stored(tmp_path / "long.txt", tokenizer) == plainly(tokenizer, [text])


@pytest.mark.parametrize(
    "token", [AddedToken("fox dog"), AddedToken("fox", rstrip=True), AddedToken("fox", lstrip=True)]
)
def test_added_tokens_survive_cuts(tmp_path, token):
    tokenizer = small_tokenizer()
    tokenizer.add_tokens([token])
    text = "fox dog  " * 20_000
    assert stored(write_jsonl(tmp_path / "a.jsonl", [text]), tokenizer) == plainly(
        tokenizer, [text]
    )


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "EleutherAI/pythia-14m",
        "HuggingFaceTB/SmolLM2-135M",
        "google-t5/t5-small",
        "google-bert/bert-base-uncased",
    ],
)
def test_published_tokenizers_on_real_text(shared, tmp_path, name):
    files = ["sanguo_yanyi.txt", "wiki.test.raw"]
    texts = [(shared / "files" / file).read_text("utf-8")[:200_000] for file in files]
    # Runs of dashes tie in T5, so they show a score that is off by its last bit.
    texts += [
        "a\x04b <|endoftext|> c",
        " ".join("-" * n for n in range(90)),
        " ".join(map(chr, range(0x21, 0xD800, 7))),
    ]
    path = write_jsonl(tmp_path / "real.jsonl", texts)
    ours = stored(path, name)
    # It is downloaded by now, and asking the Hub again takes longer than encoding.
    assert ours == plainly(AutoTokenizer.from_pretrained(name, local_files_only=True), texts)


def test_every_way_to_name_a_tokenizer_ignores_saved_truncation_and_padding(tmp_path, cache):
    texts = sentences(30)
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    limited = backend()
    limited.enable_truncation(3)
    limited.enable_padding(length=50)
    limited.save(str(tmp_path / "tokenizer.json"))
    small_tokenizer().save_pretrained(tmp_path / "folder")
    for tokenizer in (limited, tmp_path / "tokenizer.json", str(tmp_path / "folder")):
        assert stored(path, tokenizer) == plainly(small_tokenizer(), texts)
    assert limited.truncation["max_length"] == 3


def test_a_callers_use_of_the_tokenizer_neither_leaks_in_nor_is_undone(tmp_path, cache):
    path, tokenizer = write_jsonl(tmp_path / "a.jsonl", sentences(30)), small_tokenizer()
    first = stored(path, tokenizer)
    tokenizer("a fox", truncation=True, max_length=8)
    before = tokenizer.backend_tokenizer.to_str()
    assert stored(path, tokenizer) == first
    assert len(list(cache.glob("tokens/*/manifest.json"))) == 1
    assert tokenizer.backend_tokenizer.to_str() == before


def test_text_that_spells_a_special_token(tmp_path):
    texts = ["old <s>price</s> new"]
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    kept, split = small_tokenizer(), small_tokenizer(split_special_tokens=True)
    assert stored(path, kept) == plainly(kept, texts)
    assert stored(path, split) == plainly(split, texts) != plainly(kept, texts)


def test_bos_and_eos_go_around_each_document_once(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["fox", "<s>fox</s>", "fox"])
    fox = plainly(small_tokenizer("llama3"), ["fox"])
    assert stored(path, small_tokenizer("llama3"), add_bos=None, add_eos=True) == [1, *fox, 2] * 3
    fox = plainly(small_tokenizer(), ["fox"])
    plain = stored(path, small_tokenizer(), add_bos=None, add_eos=True)
    assert plain == [*fox, 2, 1, *fox, 2, *fox, 2]


def test_a_tokenizer_written_in_python(tmp_path):
    texts, tokenizer = sentences(20), ByT5Tokenizer()
    assert stored(write_jsonl(tmp_path / "a.jsonl", texts), tokenizer) == plainly(tokenizer, texts)


def test_ids_above_65535_from_added_tokens(tmp_path):
    words = Tokenizer(models.WordLevel({f"w{id_}": id_ for id_ in range(65_530)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.add_tokens([f"<new{number}>" for number in range(10)])
    path = write_jsonl(tmp_path / "a.jsonl", ["w65529 <new9> <new6> w1"])
    assert stored(path, tokenizer) == [65_529, 65_539, 65_536, 1]
    assert TextFilesDM(path, tokenizer=tokenizer).vocab_size == 65_540


def test_characters_and_bytes(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["cé", "ab"])
    assert stored(path, "byte", add_eos=True) == [99, 195, 169, 256, 97, 98, 256]
    assert stored(path, "char", add_eos=True) == [2, 3, 4, 0, 1, 4]
    data = TextFilesDM(path, tokenizer="char", add_eos=False)
    assert (data.vocab_size, data.decode(data.encode("écab"))) == (4, "écab")
    with pytest.raises(ValueError, match=r"'z' \(U\+007A\)"):
        data.encode("az")
