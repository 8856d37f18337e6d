"""Train with no Trainer. Run it again, and it goes on from the last checkpoint, exactly.

python examples/plain_loop.py README.md --steps 20
python examples/plain_loop.py README.md --steps 40
"""

import argparse
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from lm_datamodules import TextFilesDM

parser = argparse.ArgumentParser()
parser.add_argument("text")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--checkpoint", type=Path, default=Path("plain_loop.pt"))
args = parser.parse_args()

data = TextFilesDM(args.text, tokenizer="byte", seq_len=64)
torch.manual_seed(0)
sizes = {"vocab_size": data.vocab_size, "n_layer": 2, "n_embd": 32, "n_head": 2}
# In eval mode there is no dropout, whose random state would have to be saved too.
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=256, eos_token_id=256)).eval()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

parts, done = {"model": model, "optimizer": optimizer, "data": data}, 0
if args.checkpoint.exists():
    saved = torch.load(args.checkpoint, weights_only=True)
    done = saved["steps"]
    for name, part in parts.items():
        part.load_state_dict(saved[name])

# The range comes first, so that no batch is drawn after the last step.
for step, batch in zip(range(done + 1, args.steps + 1), data.iter_batches(), strict=False):
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.6f} after {data.tokens_seen:,} tokens")
    if step % 10 == 0:
        states = {name: part.state_dict() for name, part in parts.items()}
        torch.save(states | {"steps": step}, args.checkpoint)
