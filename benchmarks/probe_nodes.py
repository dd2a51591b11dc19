"""Show how a probe's time grows with the nodes, and simulate the search for bad ones at scale.

    python benchmarks/probe_nodes.py [--nodes 2,4,8] [--simulate]

The nodes are network namespaces that share this machine's cores. So the baseline is an empty job on
as many nodes, which imports torch and joins a process group.
"""

import argparse
import contextlib
import math
import random
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

from tabulate import tabulate

from zdoctor.environment.devices import FoundGpu
from zdoctor.launch.placement import Placement
from zdoctor.model.probe import ProbeResult, RunResult
from zdoctor.probes import blame, checks, links, node_checks
from zdoctor.probes.members import Member, assign_ranks
from zdoctor.probes.pairing import Search
from zdoctor.reports.formats import render_probe

ZDOCTOR = Path(sys.executable).with_name("zdoctor")
EMPTY_JOB = """
import os, torch.distributed as dist
size, rank = int(os.environ["SLURM_STEP_NUM_TASKS"]), int(os.environ["SLURM_PROCID"])
dist.init_process_group("gloo", "tcp://node01:29500", world_size=size, rank=rank)
dist.barrier()
"""
TRIALS = 20


def seconds(hosts, command, **variables):
    start = time.perf_counter()
    processes = hosts.srun(command, variables=dict.fromkeys(hosts.names, variables))
    outputs = [each.communicate() for each in processes]
    if any(each.returncode for each in processes):
        sys.exit("".join(outputs[0]))
    return time.perf_counter() - start


def on_namespaces(counts):
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))
    rows = []
    for count in counts:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.closing(import_module("hosts").Hosts(count, Path(folder))) as hosts,
        ):
            empty = seconds(hosts, [sys.executable, "-c", EMPTY_JOB], GLOO_SOCKET_IFNAME="eth0")
            flags = ["--cpu", count, "--strategy", "ddp", "--log-dir", "logs"]
            probe = seconds(hosts, [ZDOCTOR, "probe", *flags])
        rows.append((count, empty, probe, probe / empty))
    print(tabulate(rows, ("nodes", "empty job, s", "probe, s", "ratio"), floatfmt=".1f"))


def simulated(count, bad_count, seed):
    """Run rank 0's own code on `count` nodes of 8 GPUs. Only the bandwidths are made up."""
    chance, names = random.Random(seed), [f"node{number:03}" for number in range(count)]
    faults = {name: chance.choice([0.0, 0.4]) for name in chance.sample(names, bad_count)}
    members = {
        number: Member(name, gpus=tuple(FoundGpu("H100", f"GPU-{name}-{n}") for n in range(8)))
        for number, name in enumerate(names)
    }
    ranks = assign_ranks(members, Placement("srun", 0, count, 0, 1, names[0], 1), True, None)

    def rate(pair):
        return 300e9 * chance.uniform(0.85, 1) * min(faults.get(name, 1) for name in pair)

    search, has_fault = Search(links.SLOW_SHARE["cuda"]), 0.0 in faults.values()
    search.run(names, lambda pairs: [*map(rate, pairs)], has_fault)
    causes = {pair: "it hangs" for pair, each in search.rates.items() if not each}
    hosts = {name: [*range(8 * number, 8 * number + 8)] for number, name in enumerate(names)}
    made = [node_checks.arrival(members, ranks, count), node_checks.gpus(members, ranks, None)]
    made.append(links.verdict(search, hosts, {}, causes, has_fault))
    run = RunResult("ddp", "fp32", "cuda", len(ranks), checks.not_run("unknown", "simulated"))
    result = blame.locate(ProbeResult([run], "simulated", {}, [], "logs", made), ranks, True)
    return search.rounds, {*result.exclude} == {*faults}, render_probe(result, "text").count("\n")


def simulate():
    rows = []
    for count in (8, 64, 512):
        for bad in sorted({0, 1, count // 8, count // 2}):
            start = time.perf_counter()
            rounds, right, lines = zip(
                *(simulated(count, bad, n) for n in range(TRIALS)), strict=True
            )
            each = (time.perf_counter() - start) / TRIALS
            rows.append((count, bad, max(rounds), math.log2(count), sum(right), max(lines), each))
    headers = ("nodes", "bad", "most rounds", "log2(nodes)", f"right of {TRIALS}", "report lines")
    print(tabulate(rows, (*headers, "s on rank 0"), floatfmt=".2g"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", default="2,4,8", help="the numbers of nodes to time")
    parser.add_argument("--simulate", action="store_true", help="simulate up to 512 nodes instead")
    arguments = parser.parse_args()
    if arguments.simulate:
        simulate()
    else:
        on_namespaces(map(int, arguments.nodes.split(",")))


if __name__ == "__main__":
    main()
