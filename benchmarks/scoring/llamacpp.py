"""Compare KL and agreement with the real `llama-perplexity --kl-divergence`.

The pair is SmolLM2-135M and a copy with rounded weights, both in fp32. It needs the `gguf` package.
"""

import argparse
import copy
import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_datamodules import evaluate_perplexity

_NAME = "HuggingFaceTB/SmolLM2-135M"
# Our field, the label of llama.cpp's figure, and that figure's unit.
_FIGURES = (
    ("kl", r"Mean\s+KLD", 1),
    ("kl_median", r"Median\s+KLD", 1),
    ("kl_p99", r"99\.0%\s+KLD", 1),
    ("kl_max", r"Maximum KLD", 1),
    ("top1_agreement", r"Same top p", 0.01),
    ("loss_difference", r"Mean ln\(PPL\(Q\)/PPL\(base\)\)", 1),
    ("perplexity", r"Mean PPL\(Q\)", 1),
)


@torch.no_grad()
def _rounded(reference: Any) -> Any:
    """A copy whose blocks' weights have 5 bits, with a scale for every 32."""
    model = copy.deepcopy(reference)
    for weight in model.model.layers.parameters():
        if weight.ndim == 2:
            groups = weight.view(-1, 32)
            scale = groups.abs().amax(1, keepdim=True) / 15
            groups.div_(scale).round_().mul_(scale)
    return model


def _write_gguf(model: Any, tokenizer: Any, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    ids, special = range(len(tokenizer)), tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in ids]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring pairs of a head, and Transformers its two halves.
            halves = weight.view(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _llamacpp(model: Any, reference: Any, tokenizer: Any, arguments: argparse.Namespace) -> str:
    """What the second of llama.cpp's two runs prints. The first saves the reference's logits."""
    with tempfile.TemporaryDirectory() as scratch:
        weights, logits = Path(scratch, "model.gguf"), Path(scratch, "logits")
        command = [arguments.program, "-m", weights, "-f", arguments.text]
        command += ["--kl-divergence-base", logits, "--chunks", str(arguments.chunks)]
        command += ["-c", "512", "-b", "512", "-t", str(torch.get_num_threads())]
        # Its attention is in fp16 by default, even for an f32 file.
        command += ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
        _write_gguf(reference, tokenizer, weights)
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        _write_gguf(model, tokenizer, weights)
        return subprocess.check_output([*command, "--kl-divergence"], text=True)


def _main() -> None:
    parser = argparse.ArgumentParser(f"python -m {__package__}.llamacpp", description=__doc__)
    parser.add_argument("--text", required=True, help="the path of wiki.test.raw")
    parser.add_argument("--program", default="llama-perplexity", help="llama.cpp's program")
    parser.add_argument("--chunks", type=int, default=2, help="how many chunks of 512 to score")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(_NAME)
    reference = AutoModelForCausalLM.from_pretrained(_NAME, dtype=torch.float32)
    model = _rounded(reference)
    printed = _llamacpp(model, reference, tokenizer, arguments)
    [ours] = evaluate_perplexity(
        model, tokenizer, "llamacpp-wikitext", 512, arguments.chunks, reference=reference
    ).values()
    print("| Figure | llama.cpp | lm-datamodules | Difference |\n| --- | --- | --- | --- |")
    for field, label, unit in _FIGURES:
        theirs = float(re.findall(rf"{label}\s*:\s*(-?[\d.]+)", printed)[0]) * unit
        value = getattr(ours, field)
        print(f"| `{field}` | {theirs:.6f} | {value:.6f} | {value - theirs:+.6f} |")


if __name__ == "__main__":
    _main()
