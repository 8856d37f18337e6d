"""The peers' venv. It sees the running environment's packages, so every contender has one torch."""

import site
import subprocess
import sys
import venv
from pathlib import Path

from .job import BenchmarkError


def peer_python(folder: Path) -> str:
    """The interpreter of the venv in `folder`, which is built unless it is there already."""
    python, stamp = folder / "bin" / "python", folder / "installed.txt"
    steps = _install_steps()
    wanted = repr((sys.prefix, steps))
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing the peers in {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True)
        packages = next(folder.glob("lib/python*/site-packages"))
        (packages / "outer.pth").write_text("\n".join(site.getsitepackages()))
        for step in steps:
            pip = [sys.executable, "-m", "pip", "--python", str(python), "install", "--quiet"]
            if subprocess.run([*pip, *step], stdout=sys.stderr).returncode:
                raise BenchmarkError("pip failed. Install the peers, and pass --peer-python.")
        stamp.write_text(wanted)
    return str(python)


def _install_steps() -> list[list[str]]:
    return [
        # Their own pins would pull in another torch, NumPy and Transformers.
        ["--no-deps", "litdata==0.2.76", "mosaicml-streaming==0.13.0", "trl==1.20.0"],
        [
            *("--no-warn-conflicts", "accelerate", "datasets", "datatrove==0.10.1", "orjson"),
            *("boto3", "tifffile", "obstore", "requests"),
            *("Brotli", "catalogue", "pillow", "python-snappy", "zstd"),
        ],
    ]
