"""Small tokenizers of every family, trained on the spot."""

from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from . import sentences

SPECIALS = ["<unk>", "<s>", "</s>"]
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FAMILIES = [
    "gpt2",
    "neox",
    "roberta",
    "digits",
    "llama3",
    "llama2",
    "crossing",
    "unigram",
    "wordpiece",
]


@cache
def _trained(family):
    words = pre.ByteLevel(add_prefix_space=False)
    tokenizer = Tokenizer(models.BPE())
    options = {"vocab_size": 420, "special_tokens": SPECIALS, "show_progress": False}
    trainer = trainers.BpeTrainer(initial_alphabet=pre.ByteLevel.alphabet(), **options)
    tokenizer.pre_tokenizer, tokenizer.decoder = words, decoders.ByteLevel()
    if family == "neox":
        tokenizer.normalizer = normalizers.NFC()
    elif family == "roberta":
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=True)
    elif family == "digits":
        tokenizer.pre_tokenizer = pre.Sequence([pre.Digits(individual_digits=True), words])
        # Like SmolLM2, it lacks some bytes.
        trainer = trainers.BpeTrainer(**options)
    elif family == "llama3":
        as_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre.Sequence(
            [pre.Split(Regex(LLAMA3_WORDS), "isolated"), as_bytes]
        )
    elif family in ("llama2", "crossing"):
        # Trained without the split, a token can run from one word into the next.
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
        tokenizer.pre_tokenizer = pre.Metaspace(split=family == "llama2")
    elif family == "unigram":
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer = pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()])
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    elif family == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**options)
    text = [f"{line}\n\n  it's 中文。\n{line}  " for line in sentences(300)]
    tokenizer.train_from_iterator(text, trainer)
    if family in ("roberta", "digits"):
        tokenizer.add_tokens([AddedToken("<s>", rstrip=True, lstrip=True, special=True)])
    if family == "neox":
        tokenizer.add_tokens([AddedToken("  "), AddedToken("   ")])
    if family in ("llama2", "crossing"):
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    if family.startswith("llama"):
        tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer.to_str()


def backend(family="gpt2"):
    return Tokenizer.from_str(_trained(family))


def small_tokenizer(family="gpt2", **options):
    specials = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend(family), **specials | options)
