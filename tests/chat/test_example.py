from pathlib import Path

import pytest
import yaml

from support.commands import QUIET, logged, run

EXAMPLES = Path(__file__).parents[2] / "examples"
# TRL 1.20's SFTTrainer on the first four conversations, with assistant_only_loss, in fp32. Its
# template's generation block was ended before the newline that follows the end-of-turn token.
TRL_LOSS = 5.135435


def test_the_first_step_has_the_loss_that_trl_finds(shared):
    trainer = QUIET | {"max_steps": 1, "limit_val_batches": 0, "enable_checkpointing": False}
    Path("one.yaml").write_text(yaml.safe_dump({"trainer": trainer}))
    lines = (EXAMPLES / "chats.jsonl").read_text().splitlines()
    Path("four.jsonl").write_text("\n".join(lines[:4]))
    data = "--data.path=four.jsonl", "--data.split=[1, 0]"
    run("fit", f"--config={EXAMPLES / 'chat.yaml'}", "--config=one.yaml", *data)
    assert logged("train/loss") == pytest.approx([TRL_LOSS], rel=1e-4)
