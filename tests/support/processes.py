"""Real processes, forked from a server that has already paid for the imports."""

import faulthandler
import multiprocessing
import os
import pickle
import socket
import sys
import time
import traceback
from multiprocessing.connection import wait

import huggingface_hub.constants
import torch

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["support.preload"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(function, *args, environment=None):
    """Start `function(*args)`. Returns the process and the end of a pipe with its outcome."""
    receiver, sender = context.Pipe(duplex=False)
    environment = dict(os.environ) | (environment or {})
    process = context.Process(target=_main, args=(sender, environment, function, args))
    process.start()
    sender.close()
    return process, receiver


def start_ranks(function, world_size, *args, nodes=1):
    """Start one process per rank, with the environment that torchrun would give it."""
    per_node = world_size // nodes
    common = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": per_node,
        "TORCHELASTIC_RUN_ID": "test",
    }
    started = []
    for rank in range(world_size):
        own = {"RANK": rank, "LOCAL_RANK": rank % per_node, "GROUP_RANK": rank // per_node}
        environment = {key: str(value) for key, value in (common | own).items()}
        started.append(start(function, *args, environment=environment))
    return started


def finish(started, timeout=240):
    """Each process's return value. The first failure, or a hang, fails the test."""
    results, waiting = {}, [receiver for _, receiver in started]
    deadline = time.monotonic() + timeout
    try:
        while waiting:
            ready = wait(waiting, deadline - time.monotonic())
            assert ready, "the processes hang"
            for receiver in ready:
                failure, results[receiver] = pickle.loads(receiver.recv_bytes())
                assert failure is None, failure
                waiting.remove(receiver)
    finally:
        for process, _ in started:
            process.join(0 if waiting else 10)
            process.kill()
    return [results[receiver] for _, receiver in started]


def run_ranks(function, world_size, *args, nodes=1):
    return finish(start_ranks(function, world_size, *args, nodes=nodes))


def _main(sender, environment, function, args):
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    faulthandler.enable()
    # Lightning reads the rank on import, which the fork server did before there was one.
    import datasets
    from lightning.pytorch.utilities import rank_zero_only

    rank_zero_only.rank = int(os.environ.get("RANK", 0))
    # Likewise this, under whichever test started the server.
    is_offline = "HF_HUB_OFFLINE" in os.environ
    huggingface_hub.constants.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE = is_offline
    datasets.config.HF_DATASETS_OFFLINE = is_offline
    if "HF_ENDPOINT" in os.environ:
        from .hub import point_libraries_at

        point_libraries_at(os.environ["HF_ENDPOINT"], setattr)
    try:
        outcome = None, function(*args)
    except BaseException:
        outcome = traceback.format_exc(), None
    sys.stderr.flush()
    sender.send_bytes(pickle.dumps(outcome))
