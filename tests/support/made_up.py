"""Made-up text, in the layout of each repository that the package reads."""

import gzip
import json
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from . import sentences

WIKITEXTS = [f"wikitext-{size}-{kind}" for size in (2, 103) for kind in ("raw-v1", "v1")]
WIKI_SPLITS = {"train": 40, "validation": 60, "test": 60}
# (repository, configuration): the name of a file, each split's documents by file, and the
# sentences in a document. Where a test counts documents, the sample of real text has as many.
LAYOUTS = {
    ("allenai/c4", "en"): (
        "en/c4-{split}.{index:05}-of-{c4_files:05}.json.gz",
        {"train": [500, 500, 500], "validation": [250, 250]},
        8,
    ),
    ("emozilla/pg19", "default"): (None, {"train": [3, 2], "validation": [5], "test": [2]}, 200),
    ("roneneldan/TinyStories", "default"): (None, {"train": [1000, 1000], "validation": [316]}, 1),
    ("Skylion007/openwebtext", "plain_text"): (None, {"train": [300, 300]}, 8),
    ("HuggingFaceFW/fineweb-edu", "sample-10BT"): (None, {"train": [200, 200]}, 3),
    ("liang2kl/RedPajama-Data-1T-Sample-Backup", "default"): (None, {"train": [300, 300]}, 3),
    ("NeelNanda/c4-10k", "default"): (None, {"train": [1000]}, 8),
}
PARQUET = "data/{split}-{index:05}-of-{files:05}.parquet"
BABYLM = {"2026-Strict-Small": "train.txt", "dev": "dev", "Test": "test"}


@cache
def documents(repo, split):
    """The documents of a repository in `LAYOUTS`. No two splits have the same."""
    _, splits, length = next(layout for (name, _), layout in LAYOUTS.items() if name == repo)
    lines = sentences(sum(splits[split]) * length, f"{repo} {split}")
    return [" ".join(lines[start : start + length]) for start in range(0, len(lines), length)]


def articles(config, split):
    """The rows of each WikiText article. A blank line is an empty row."""
    lines = sentences(WIKI_SPLITS[split], f"{config} {split}")
    return [
        [f" = Topic {n} = \n", "", f" {line} \n", "", " = = More = = \n", "", f" {line} \n", ""]
        for n, line in enumerate(lines)
    ]


def book_lines(part):
    return sentences(64 * 50, f"book {part}")


def baby_text(source, ending):
    return "\n".join(sentences(50, f"{source} {ending}")) + "\n"


def write_repositories(root):
    for (repo, config), (pattern, splits, _) in LAYOUTS.items():
        files = {split: {} for split in splits}
        for split, counts in splits.items():
            totals = {"files": len(counts), "c4_files": 1024 if split == "train" else 8}
            for index, count in enumerate(counts):
                name = (pattern or PARQUET).format(split=split, index=index, **totals)
                files[split][name] = documents(repo, split)[sum(counts[:index]) :][:count]
        _write_repository(root / repo, {config: files})

    by_line, by_page = {}, {}
    for config in WIKITEXTS:
        for split in WIKI_SPLITS:
            rows, name = articles(config, split), f"{config}/{split}-00000-of-00001.parquet"
            by_line.setdefault(config, {})[split] = {name: ["", *(r for a in rows for r in a)]}
            pages = {f"{config}/{config}-{split}.parquet": ["".join(page) for page in rows]}
            by_page.setdefault(config, {})[split] = pages
    _write_repository(root / "Salesforce/wikitext", by_line)
    _write_repository(root / "EleutherAI/wikitext_document_level", by_page, "page")

    for part in (1, 2):
        text = "\n".join(book_lines(part)) + "\n"
        _created(root / f"rojagtap/bookcorpus/books_large_p{part}.txt").write_bytes(text.encode())
    for repo, ending in BABYLM.items():
        for source in ("childes", "gutenberg"):
            path = _created(root / f"BabyLM-community/BabyLM-{repo}/{source}.{ending}")
            path.write_bytes(baby_text(source, ending).encode())
    return root


def _write_repository(folder, configs, column="text"):
    card = []
    for config, splits in configs.items():
        listed = [{"split": split, "path": list(files)} for split, files in splits.items()]
        card.append({"config_name": config, "data_files": listed})
        for name, rows in (file for files in splits.values() for file in files.items()):
            if name.endswith(".parquet"):
                pq.write_table(pa.table({column: rows}), _created(folder / name))
            else:
                lines = "".join(json.dumps({column: row}) + "\n" for row in rows)
                _created(folder / name).write_bytes(gzip.compress(lines.encode(), 1, mtime=0))
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': card})}---\n")


def _created(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
