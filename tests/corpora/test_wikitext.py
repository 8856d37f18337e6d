import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lm_datamodules import Packed, WikiTextDM

from support import digest, quiet_trainer, stream_of
from support.training import Recorder

REFERENCE = (
    'WikiTextDM("wikitext-103-v1", seq_len=256, batch_format="xy", add_bos=False, add_eos=False)'
    ", val"
)
BYTES = {"tokenizer": "byte", "chunking": Packed(keep_tail=True)}


@pytest.mark.parametrize("tokenizer", ["openai-community/gpt2", "EleutherAI/pythia-14m"])
def test_reference_rows(hub, expected, tokenizer):
    data = WikiTextDM(
        "wikitext-103-v1",
        tokenizer=tokenizer,
        seq_len=256,
        batch_format="xy",
        add_bos=False,
        add_eos=False,
    )
    x, y = map(torch.stack, zip(*data.val_dataset, strict=True))
    found = {name: {"shape": [*t.shape], "digest": digest(t)} for name, t in (("x", x), ("y", y))}
    assert found == expected["reference"]["tokens"][tokenizer][REFERENCE]


@pytest.mark.parametrize("size", ["2", "103"])
@pytest.mark.parametrize("kind", ["raw-v1", "v1"])
def test_a_document_is_an_article(hub, shared, size, kind):
    data = WikiTextDM(f"wikitext-{size}-{kind}", **BYTES)
    articles = [stream_of(data, split).count(256) for split in ("train", "val", "test")]
    # Counts of 62 for test take two lines of a formula in "Constant k filter" for titles.
    assert articles == [40, 60, 60]


def test_validating_downloads_only_its_file_and_then_works_offline(hub):
    def validate():
        model = Recorder(lambda batch: digest(batch["input_ids"]))
        quiet_trainer(limit_val_batches=2).validate(model, WikiTextDM(**BYTES), verbose=False)
        return model.evaluated

    online = validate()
    assert hub.downloads() == [
        "Salesforce/wikitext/wikitext-2-raw-v1/validation-00000-of-00001.parquet"
    ]
    hub.stop()
    assert validate() == online


@pytest.mark.parametrize("is_local", [False, True])
def test_a_changed_repository_gets_new_tokens(hub, shared, tmp_path, is_local):
    copy = tmp_path / "Salesforce/wikitext"
    shutil.copytree(shared / "hub/Salesforce/wikitext", copy, copy_function=shutil.copyfile)
    hub.handler.root = tmp_path
    for text in ("before", "after!"):
        file = copy / "wikitext-2-raw-v1/test-00000-of-00001.parquet"
        pq.write_table(pa.table({"text": [text]}), file)
        data = WikiTextDM(repo=copy if is_local else None, **BYTES)
        assert data.decode(data.test_dataset[0]["labels"]) == f"{text}<|endoftext|>"
    assert len(hub.downloads()) == (0 if is_local else 2)
