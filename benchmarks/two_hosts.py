"""Run simulate, reduce and train across two network namespaces, and compare with one host. Needs root.

python benchmarks/two_hosts.py
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack
from pathlib import Path

from kills import JOB, checksums

HOSTS = {f"hpcsim-{os.getpid()}-{n}": f"192.0.2.{n}" for n in (1, 2)}  # joined only to each other
# Stands in for ssh: drops its options, and runs the command on the host with that address.
REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=hpcsim-{pid}-${{1##*.}}; shift
exec ip netns exec "$host" unshare --uts sh -c "hostname $host; exec $*"
"""


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def main():
    first, second = HOSTS
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as undo:
        for host in HOSTS:
            ip("netns", "add", host)
            undo.callback(ip, "netns", "delete", host)
        ip("link", "add", "eth0", "netns", first, "type", "veth", "peer", "name", "eth0", "netns", second)
        for host, address in HOSTS.items():
            ip("-n", host, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip("-n", host, "link", "set", device, "up")
        shell, one, two = Path(scratch, "remote-shell"), Path(scratch, "one"), Path(scratch, "two")
        shell.write_text(REMOTE_SHELL.format(pid=os.getpid()))
        shell.chmod(0o755)
        hydra = Path(sysconfig.get_path("scripts"), "mpiexec.hydra")
        launcher = (
            f"{hydra} -launcher ssh -launcher-exec {shell} -iface eth0 -hosts {','.join(HOSTS.values())}"
        )
        sent = 0
        for stage in ("simulate", "reduce", "train"):
            command = [sys.executable, "-m", "hpcsim", stage, JOB, "--ranks", "2", "--out"]
            subprocess.run([*command, one], check=True, stdout=subprocess.DEVNULL)
            subprocess.run(
                ["ip", "netns", "exec", first, *command, two, "--launcher", launcher, "--interface", "eth0"],
                env=os.environ | {"UCX_TLS": "self,tcp", "UCX_NET_DEVICES": "eth0"},
                check=True,
            )
            before, sent = (
                sent,
                int(ip("netns", "exec", second, "cat", "/sys/class/net/eth0/statistics/tx_bytes")),
            )
            print(f"{stage}: the second host sent {sent - before:,} bytes", flush=True)
        same = checksums(one) == checksums(two)
        print(f"{len(checksums(two))} files of results: {'identical' if same else 'DIFFERENT'}")
    sys.exit(not same)


if __name__ == "__main__":
    main()
