"""Run an example's run.sh through bash and the real launcher, without starting a process.

The launcher is stopped just before it would start the training process, and the calling rank then
runs the script in its place.

The node is assumed to have 8 GPUs. SLURM is simulated: the variables that the `#SBATCH` lines imply
are set, and `srun` runs its command as it would on the last node.
"""

import base64
import json
import os
import re
import subprocess
import sys
from unittest import mock

from accelerate.commands import launch as accelerate_launch
from deepspeed.launcher import launch as deepspeed_launch
from deepspeed.launcher import runner
from torch.distributed import run as torchrun

# Shell functions that replace the launchers and SLURM, and record the command and its environment.
SHELL_STUBS = r"""
record() { { printf '%s\0' "$@"; printf '\1'; env -0; } > "$RECORD"; }
torchrun() { record torchrun "$@"; }
deepspeed() { record deepspeed "$@"; }
accelerate() { record accelerate "$@"; }
python() { record python "$@"; }
scontrol() { printf 'node1\nnode2\n'; }
srun() { SLURM_PROCID=$RANK SLURM_LOCALID=$RANK SLURM_NODEID=$((SLURM_NNODES - 1)) "$@"; }
export -f record torchrun deepspeed accelerate python
source "$0"
"""


class Started(Exception):
    """Raised instead of starting a process. The arguments are its command and environment."""


def through_launcher(script):
    """Return the argv that the launcher would give the training script, and set its environment."""
    record = f"command-{os.getpid()}"
    environment = {**os.environ, **slurm_variables(script), "RECORD": record}
    subprocess.run(["bash", "-c", SHELL_STUBS, script], env=environment, check=False)
    with open(record) as file:
        words, _, variables = file.read().partition("\1")
    tool, *arguments = words.split("\0")[:-1]
    os.environ.update(pair.split("=", 1) for pair in variables.split("\0")[:-1])
    launchers = {"torchrun": by_torchrun, "deepspeed": by_deepspeed, "accelerate": by_accelerate}
    return launchers.get(tool, list)(arguments)


def slurm_variables(script):
    """Return the environment variables that sbatch would set for the script's `#SBATCH` lines."""
    with open(script) as file:
        directives = dict(re.findall(r"^#SBATCH --([\w-]+)=(\S+)", file.read(), re.MULTILINE))
    if not directives:
        return {}
    nodes, per_node = directives.get("nodes", "1"), directives.get("ntasks-per-node")
    return {
        "SLURM_JOB_NAME": directives.get("job-name", script),
        "SLURM_NNODES": nodes,
        "SLURM_NODEID": "0",
        "SLURM_NTASKS": directives.get("ntasks", str(int(nodes) * int(per_node or 1))),
        **({"SLURM_NTASKS_PER_NODE": per_node} if per_node else {}),
    }


def by_torchrun(arguments):
    """Parse torchrun's arguments, print the topology, and return the training script's argv."""
    config, _, command = torchrun.config_from_args(torchrun.parse_args(arguments))
    print("ranks:", config.nproc_per_node * config.max_nodes)
    print("meet at:", config.rdzv_endpoint.partition(":")[0])
    print("node rank:", config.rdzv_configs.get("rank"))
    os.environ["TORCHELASTIC_RUN_ID"] = config.run_id or "none"
    return command[1:]


def by_deepspeed(arguments):
    """Run both stages of the deepspeed launcher, print the GPUs, and return the script's argv."""
    with mock.patch.object(runner.get_accelerator(), "device_count", return_value=8):
        command, _ = until_started(lambda: runner.main(arguments))
    sys.argv = command[3:]
    print("gpus:", json.loads(base64.urlsafe_b64decode(deepspeed_launch.parse_args().world_info)))
    return until_started(deepspeed_launch.main)[0][2:]


def by_accelerate(arguments):
    """Run `accelerate launch`, apply its environment, and return the training script's argv."""
    options = accelerate_launch.launch_command_parser().parse_args(arguments[1:])

    def start(given):
        print("ranks:", int(given.nproc_per_node) * int(given.nnodes.partition(":")[0]))
        raise Started([given.training_script, *given.training_script_args], dict(os.environ))

    with (
        mock.patch.object(torchrun, "run", start),
        mock.patch("accelerate.utils.launch.is_port_in_use", return_value=False),
    ):
        command, environment = until_started(lambda: accelerate_launch.launch_command(options))
    os.environ.update(environment)
    return command[command.index(options.training_script) :]


def until_started(launch):
    """Call `launch`, and return the command and environment of its first Python subprocess."""
    real = subprocess.Popen

    def start(command, env=None, **options):
        if command[0] != sys.executable:
            return real(command, env=env, **options)
        raise Started(command, env)

    try:
        with mock.patch.object(subprocess, "Popen", start):
            launch()
    except Started as started:
        return started.args
    raise AssertionError("the launcher started nothing")
