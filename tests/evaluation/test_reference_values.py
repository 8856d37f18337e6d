"""Tokens and perplexities against values that were computed independently."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from lm_datamodules import calibration_samples, evaluate_perplexity, load_slice
from lm_datamodules.tokenization import load_tokenizer

from support import digest

pytestmark = pytest.mark.usefixtures("hub", "warm_cache")
PYTHIA = "EleutherAI/pythia-14m"
STANDARD = ("wikitext", "c4", "pg19")
PROTOCOLS = ("gptq-wikitext2", "gptq-c4", "gptq-c4-new", "llamacpp-wikitext")


def test_tokens(expected):
    found, wanted = {}, {}
    for name in ("openai-community/gpt2", PYTHIA):
        tokenizer = load_tokenizer(name)
        rows = {"calibration_samples(seed=0)": calibration_samples(tokenizer)}
        for text in ("wikitext", "c4", "pg19"):
            rows[f"load_slice('{text}', seq_len=1024)"] = load_slice(text, tokenizer, 1024)
            rows[f"load_slice('{text}', seq_len=2048)"] = load_slice(text, tokenizer)
        for text in ("gptq-wikitext2", "gptq-c4", "gptq-c4-new"):
            rows[f"load_slice('{text}', seq_len=1024)"] = load_slice(text, tokenizer, 1024)
        for text in ("gptq-wikitext2", "gptq-c4"):
            key = f"calibration_samples(source='{text}', n=128, seq_len=1024, seed=0)"
            rows[key] = calibration_samples(tokenizer, text, seq_len=1024)
        for key, ids in rows.items():
            assert ids.dtype == torch.int64
            found[name, key] = {"shape": list(ids.shape), "digest": digest(ids)}
        values = expected["reference"]["tokens"][name] | expected["protocols"]["tokens"][name]
        wanted |= {(name, key): value for key, value in values.items() if "DM(" not in key}
    assert found == wanted


def test_perplexities(expected):
    model = AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float32)
    tokenizer = load_tokenizer(PYTHIA)
    cases = {f"{name}, seq_len=1024, max_windows=6": (name, 1024, 6, None) for name in STANDARD}
    cases |= {f"{name}, seq_len=512, max_windows=8": (name, 512, 8, None) for name in PROTOCOLS}
    cases["wikitext, seq_len=512, max_windows=8, stride=256"] = ("wikitext", 512, 8, 256)
    cases["harness-wikitext, seq_len=512, the first 2 pages"] = ("harness-wikitext", 512, 2, None)
    values = {**expected["reference"]["perplexity"][PYTHIA]}
    values |= expected["protocols"]["perplexity"][PYTHIA]
    for key, (name, seq_len, count, stride) in cases.items():
        # Comparing the tokenizer with the model's asks the Hub, and once is enough.
        options = {"stride": stride, "allow_other_tokenizer": name != "c4"}
        result = evaluate_perplexity(model, tokenizer, name, seq_len, count, **options)[name]
        found = vars(result) | {"plus_minus": result.perplexity * result.loss_stderr}
        wanted = {k: v for k, v in values[key].items() if not k.startswith("with_")}
        assert {k: found[k] for k in wanted} == pytest.approx(wanted, rel=1e-4), key
