"""Prints, for each rank, the GPU that a context picks and what the rank is bound to. The context gets a CPU engine."""

import json
import os
from pathlib import Path

import distgemm as dg
from distgemm.cluster import gpus
from distgemm.runtime import selection

picked, make_engine = [], selection.make_engine


def note_the_gpu(backend, device, chosen, threads):
    picked.append(chosen)
    return make_engine("cpu", None, chosen, threads)


selection.make_engine = note_the_gpu
with dg.Context() as context:
    visible, policies = gpus.visible(), Path("/proc/self/numa_maps")
    mine = {
        "gpu": bytes.fromhex(visible[picked[0]].uuid).rstrip(b"\0").decode() if visible else None,
        "visible": len(visible),
        "cpus": sorted(os.sched_getaffinity(0)),
        "memory": policies.read_text().split()[1].partition(":")[0] if policies.exists() else None,
    }
    everyone = context._dispatcher.team.allgather_checked(lambda: mine)
    if context.rank == 0:
        print(json.dumps(everyone))
