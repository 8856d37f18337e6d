import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from lm_datamodules import PromptDM
from lm_datamodules.corpora import prompt_records
from lm_datamodules.errors import UserError

from support.tokenizers import small_tokenizer

PAIRS = [(f"Q{n % 61}é" + "?" * (n % 23), "a" * (n % 19)) for n in range(1300)]
CASES = {
    "hashed": {"split": (0.7, 0.2, 0.1), "split_seed": 3},
    "by position": {"split": (0.7, 0.2, 0.1), "split_by": "position", "batch_format": "xy"},
    "limited": {"max_train_tokens": 999, "max_eval_tokens": 99, "add_bos": True},
    "characters": {"tokenizer": "char", "val_data": PAIRS[:9], "add_eos": False},
}
# What `observed` gives in the last release, which held the records in memory.
RELEASED = {
    "hashed": (
        ["4d00eb0350b1305d:0+19451", "85663707f51749ec:0+5404", "a34ac23cd14c15f8:0+2828"],
        "fbc5f48cf9a36ca3",
        [
            "has 43 records with no target",
            "cut 516 records of 909",
            "has 16 records with no target",
            "cut 130 records of 256",
            "has 10 records with no target",
            "cut 73 records of 135",
        ],
    ),
    "by position": (
        ["cda0c654354a5eea:0+19827", "584944d4a625b9c9:0+5752", "51da5a5bcfd60821:0+2823"],
        "69af9a3a2bb4133f",
        [
            "has 48 records with no target",
            "cut 466 records of 909",
            "has 14 records with no target",
            "cut 137 records of 261",
            "has 7 records with no target",
            "cut 64 records of 130",
        ],
    ),
    "limited": (
        ["77789e51fea56063:0+995", "0dd5522d93e563ef:0+88", "0dd5522d93e563ef:0+88"],
        "20afaa7c04e29a0a",
        [
            "has 64 records with no target",
            "cut 711 records of 1,173",
            "has 5 records with no target",
            "cut 69 records of 127",
        ],
    ),
    "characters": (
        ["d9fe0f15757c90e5:0+26469", "15865939bfa73c3f:0+99", "15865939bfa73c3f:0+99"],
        "5e7af51036826018",  # less the rows with no target
        [
            "has 69 records with no target",
            "cut 604 records of 1,300",
            "has 1 record with no target",
        ],
    ),
}


def observed(data, options, caplog):
    """Each split's fingerprint, a digest of all rows and predictions, and the counts said."""
    module = PromptDM(data, **{"tokenizer": "byte", "seq_len": 24} | options)
    with caplog.at_level("INFO", "lm_datamodules"):
        splits = [module.train_dataset, module.val_dataset, module.test_dataset]
    rows = [list(row.values() if isinstance(row, dict) else row) for s in splits for row in s]
    rows += [[*b["inputs"].values(), b["targets"]] for b in module.predict_dataloader()]
    digest = hashlib.sha256(json.dumps(rows, default=lambda ids: ids.tolist()).encode())
    said = re.findall(r"has \d+ records? with no target|cut [\d,]+ records? of [\d,]+", caplog.text)
    return (
        [split.by_source[""].store.fingerprint for split in splits],
        digest.hexdigest()[:16],
        said,
    )


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("form", ["list", "file in many shards"])
def test_rows_counts_and_fingerprints_are_the_releases(case, form, tmp_path, caplog, monkeypatch):
    data = PAIRS
    if form != "list":
        monkeypatch.setattr(prompt_records, "TASK_BYTES", 20_000)
        data = write(tmp_path / "a.jsonl", [{"prompt": p, "target": t} for p, t in PAIRS])
    assert observed(data, CASES[case], caplog) == RELEASED[case]


def test_a_file_is_read_once_for_all_splits_and_runs(tmp_path):
    path, seen = write(tmp_path / "a.jsonl", [{"q": f"Q{n}"} for n in range(50)]), []

    def transform(record):
        seen.append(record)
        return record["q"], "é"

    for _ in range(2):
        data = PromptDM(path, tokenizer="byte", transform=transform, cache_key="v1")
        with ThreadPoolExecutor(2) as executor:
            data.prepare_data(executor)
        assert len(data.train_dataset) + len(data.val_dataset) == 50
        assert [t for batch in data.predict_dataloader() for t in batch["targets"]] == ["é"] * 50
    assert len(seen) == 50


TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n\n{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]\n\n{% endif %}"
)
TURNS = [
    {"role": role, "content": content}
    for role, content in zip(["user", "assistant"] * 2, ["Hi", "Yes?", "Why", "So"], strict=True)
]
SHAREGPT = [{"from": ["human", "gpt"][n % 2], "value": t["content"]} for n, t in enumerate(TURNS)]


@pytest.mark.parametrize(
    "record",
    [
        TURNS,
        {"messages": TURNS},
        {"conversations": SHAREGPT},
        {"prompt": SHAREGPT[:3], "target": "So"},
        {"prompt": TURNS[:3], "completion": TURNS[3:]},
        (TURNS[:3], "So"),
    ],
)
def test_a_conversation_has_the_templates_ids_and_no_others(record):
    tokenizer = small_tokenizer("llama3")
    prompt, whole = (
        tokenizer.apply_chat_template(
            turns, chat_template=TEMPLATE, add_generation_prompt=prompts, return_dict=True
        )["input_ids"]
        for turns, prompts in [(TURNS[:3], True), (TURNS, False)]
    )
    options = {"tokenizer": tokenizer, "chat_template": TEMPLATE, "split": (1, 0), "batch_size": 1}
    data = PromptDM([record, ("Q", "A")], **options)
    chat, plain = data.train_dataset
    assert chat["input_ids"].tolist() == whole
    assert chat["labels"].tolist() == [-100] * len(prompt) + whole[len(prompt) :]
    assert data.decode(plain["labels"]) == "A" + tokenizer.eos_token
    batch, _ = data.predict_dataloader()
    assert (batch["inputs"]["input_ids"].tolist(), batch["targets"]) == ([prompt], ["So"])


def test_an_unanswered_conversation_predicts_but_does_not_train(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"messages": TURNS}, {"messages": TURNS[:3]}])
    # The byte tokenizer has no special token that text can spell.
    template = TEMPLATE.replace("{{ bos_token }}", "").replace("{{ eos_token }}", "")
    data = PromptDM(path, tokenizer="byte", chat_template=template, split=(1, 0))
    assert [batch["targets"] for batch in data.predict_dataloader()] == [["So", ""]]
    with pytest.raises(UserError, match=r"a.jsonl, line 2: .* no answer"):
        data.setup("fit")
    with pytest.raises(UserError, match="no chat template"):
        PromptDM(path, tokenizer="byte").predict_dataloader()


def test_splits_that_are_named_for_fine_tuning():
    given = {name: [(name, "!")] for name in ("train_sft", "test_sft", "train_gen")}
    data = PromptDM(given, tokenizer="byte", add_eos=False)
    rows = (data.train_dataset[0], data.val_dataset[0])
    assert [data.decode(row["input_ids"]) for row in rows] == ["train_sft!", "test_sft!"]
