"""Making sure that all ranks hold the same data, and that none waits for one that has failed."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ..errors import UserError
from ..lightning_internals import patient_barrier
from ..loading.source_order import differences

Descriptions = dict[str, dict[str, Any]]


def on_all_ranks(open_data: Callable[[], Descriptions]) -> None:
    """Call `open_data`, which describes each split, and compare with the other ranks."""
    failure = None
    # A rank may have to build what it lacks, for longer than the process group would wait.
    with patient_barrier() as patient:
        try:
            mine: Descriptions | str = open_data()
        except Exception as error:
            failure, mine = error, str(error)
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, mine, group=patient.group)
    if failure:
        raise failure
    for rank, theirs in enumerate(everyone):
        if isinstance(theirs, str):
            raise UserError(f"Rank {rank} could not open the data: {theirs}")
    for rank, theirs in enumerate(everyone):
        for split in everyone[0] | theirs:
            if changes := differences(theirs.get(split, {}), everyone[0].get(split, {})):
                raise UserError(
                    f"Ranks {rank} and 0 hold different {split} data: they differ in "
                    f"{' and '.join(changes)}. Give every rank the same files, arguments and seed=."
                )
