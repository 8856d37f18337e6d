import sys

import dask
import distributed.cfexecutor
import pytest
from distributed import KilledWorker, LocalCluster, get_task_stream
from huggingface_hub import constants

from support.commands import logged, refusal, run, write_config
from support.processes import finish, free_port, start

PYTHIA = "EleutherAI/pythia-14m"


def files_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.suffix == ".bin"
    }


def run_offline(*arguments):
    import datasets

    # Both libraries read the variable on import, which the fork server has already done.
    constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = True
    run(*arguments)


@pytest.fixture
def config(text_file):
    arguments = f"path: {text_file}, tokenizer: byte, seq_len: 16"
    return write_config(f"{{class_path: TextFilesDM, init_args: {{{arguments}}}}}")


def test_a_prepared_run_builds_nothing_and_needs_no_network(hub, shared, cache):
    arguments = f"tokenizer: {PYTHIA}, seq_len: 16, chunking: BestFit, max_eval_samples: 2"
    slices = {"slices": ["wikitext"], "seq_len": 16, "max_windows": 1}
    config = write_config(
        f"{{class_path: WikiTextDM, init_args: {{{arguments}, batch_size: 1}}}}",
        {"model": PYTHIA},
        callbacks=[{"class_path": "PerplexityCallback", "init_args": slices}],
        enable_checkpointing=False,
        val_check_interval=2,
    )
    run("prepare", config)
    prepared = files_in(cache)
    assert any(name.startswith("plans") for name in prepared)
    hub.stop()
    for command in ("fit", "test"):
        finish([start(run_offline, command, config, environment={"HF_HUB_OFFLINE": "1"})])
    assert files_in(cache) == prepared
    assert len(logged("perplexity/wikitext") + logged("perplexity/wikitext", 1)) == 3


def test_a_dask_cluster_builds_the_same_cache(config, cache, tmp_path):
    run("prepare", config)
    options = {"processes": False, "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=1, host="127.0.0.1", **options) as cluster,
        cluster.get_client() as client,
        get_task_stream(client) as tasks,
    ):
        address = cluster.scheduler_address
        run("prepare", config, "--scheduler", address, "--data.cache_dir", tmp_path / "dask")
    assert tasks.data
    assert files_in(tmp_path / "dask") == files_in(cache) != {}


def test_workers_that_keep_dying(config, capsys, monkeypatch):
    def submit(self, task):
        raise KilledWorker("task", None, 3)

    monkeypatch.setattr(distributed.cfexecutor.ClientExecutor, "submit", submit)
    options = {"processes": False, "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, host="127.0.0.1", **options) as cluster:
        message = refusal(capsys, "prepare", config, "--scheduler", cluster.scheduler_address)
    assert "finished work is kept" in message


def test_a_scheduler_that_is_not_there(config, capsys):
    address = f"tcp://127.0.0.1:{free_port()}"
    with dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        message = refusal(capsys, "prepare", config, "--scheduler", address)
    assert f"Could not reach a Dask scheduler at {address}" in message


def test_without_dask(config, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "dask[distributed]" in refusal(
        capsys, "prepare", config, "--scheduler=tcp://127.0.0.1:1"
    )


def test_without_data(capsys):
    assert "no data" in refusal(capsys, "prepare")
