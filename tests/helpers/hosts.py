"""Nodes on one machine: network namespaces on a bridge, each with its own host name.

All of them are inside one more namespace, so they reach nothing else, and need no privileges where
the kernel allows user namespaces. As on Debian, each node's own name resolves to loopback there.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys

import psutil

_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_OUTER = ["unshare", "--net", "--mount", *["--map-root-user"] * (os.geteuid() != 0)]
PORT = 29400


def why_unavailable():
    if missing := [
        e for e in ("ip", "tc", "unshare", "nsenter") if not shutil.which(e, path=_PATH)
    ]:
        return f"the nodes need {' and '.join(missing)}"
    done = subprocess.run([*_OUTER, "true"], capture_output=True, text=True)
    return done.stderr.strip()


class Hosts:
    def __init__(self, count, folder):
        self.names = [f"node{number:02}" for number in range(1, count + 1)]
        self.addresses = {name: f"10.77.0.{n}" for n, name in enumerate(self.names, 1)}
        self.folder, self._started, self._holders = folder, [], {}
        self._switch = self._hold(_OUTER)
        self.shell(None, "ip link add switch type bridge; ip link set switch up")
        for name, address in self.addresses.items():
            self._holders[name] = holder = self._hold(self._enter(None, "unshare", "-num"))
            self.shell(
                None,
                f"ip link add {name} type veth peer name eth0 netns {holder.pid};"
                f"ip link set {name} master switch up",
            )
            known = self.addresses | {name: "127.0.1.1", "localhost": "127.0.0.1"}
            (table := folder / f"hosts.{name}").write_text(
                "".join(f"{a} {n}\n" for n, a in known.items())
            )
            self.shell(
                name,
                f"hostname {name}; mount --bind {shlex.quote(str(table))} /etc/hosts;"
                f"ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up",
            )

    def _hold(self, command):
        """Start a process that keeps new namespaces alive until its input is closed."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._started.append(
            holder := subprocess.Popen([*command, "sh", "-c", "echo; cat"], **pipes)
        )
        assert holder.stdout.readline()
        return holder

    def _enter(self, name, *command):
        pid = (self._holders[name] if name else self._switch).pid
        user = ["--user", "--preserve-credentials"] * (os.geteuid() != 0)
        kinds = ["--net", "--mount", *["--uts"] * bool(name)]
        return ["nsenter", f"--target={pid}", *user, *kinds, *command]

    def shell(self, name, script):
        """Run commands on a node, or with None on the switch."""
        environment = {**os.environ, "PATH": _PATH}
        subprocess.run(self._enter(name, "sh", "-ec", script), check=True, env=environment)

    def unplug(self, name):
        self.shell(None, f"ip link set {name} down")

    def separate(self, name, others):
        for other in others:
            self.shell(name, f"ip route add blackhole {self.addresses[other]}")

    def throttle(self, name, rate):
        self.shell(name, f"tc qdisc add dev eth0 root tbf rate {rate} burst 64kb latency 200ms")

    def unshare_folder(self, name, folder):
        self.shell(name, f"mount -t tmpfs tmpfs {shlex.quote(str(folder))}")

    def start(self, name, command, **variables):
        environment = {k: v for k, v in os.environ.items() if k != "GLOO_SOCKET_IFNAME"}
        process = subprocess.Popen(
            self._enter(name, "env", f"--chdir={self.folder}", *map(str, command)),
            env=environment | {key: str(value) for key, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self._started.append(process)
        return process

    def srun(self, command, tasks=None, variables=None):
        """Start `tasks` on each node with srun's variables, and with `variables` by node."""
        tasks = tasks or [1] * len(self.names)
        step = {"JOB_ID": 7, "STEP_ID": 0, "STEP_NUM_TASKS": sum(tasks)}
        step |= {"STEP_NUM_NODES": len(tasks), "STEP_TASKS_PER_NODE": ",".join(map(str, tasks))}
        step["STEP_NODELIST"] = f"node[01-{len(tasks):02}]"
        places = [(node, local) for node, count in enumerate(tasks) for local in range(count)]
        started = []
        for rank, (node, local) in enumerate(places):
            own = step | {"PROCID": rank, "NODEID": node, "LOCALID": local}
            more = (variables or {}).get(self.names[node], {})
            environment = {f"SLURM_{key}": value for key, value in own.items()} | more
            started.append(self.start(self.names[node], command, **environment))
        return started

    def torchrun(self, command, variables=None):
        agent = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
        agent += [
            "--nnodes",
            len(self.names),
            "--master-addr",
            self.names[0],
            "--master-port",
            PORT,
        ]
        return [
            self.start(
                name, [*agent, "--node-rank", n, *command], **(variables or {}).get(name, {})
            )
            for n, name in enumerate(self.names)
        ]

    def close(self):
        for each in reversed(self._started):
            with contextlib.suppress(psutil.Error):
                children = psutil.Process(each.pid).children(True) if each.poll() is None else ()
                for child in children:
                    with contextlib.suppress(psutil.Error):
                        child.kill()
            each.kill()
            each.communicate()
