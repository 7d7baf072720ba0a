"""What a local run listens on, and whom its Dask cluster lets in."""

import json
import signal
import stat
import urllib.request
from contextlib import suppress

import psutil
import pytest
from distributed import Client, Security
from processes import family, has_begun, ranks, running, wait_for

from hpcsim.engine.dask import security


def test_a_local_run_listens_on_loopback_only(tmp_path):
    addresses = set()
    with running("run", tmp_path / "run") as process:

        def look():
            for member in family(process):
                with suppress(psutil.Error):
                    addresses.update(c.laddr for c in member.net_connections() if not c.raddr)
            return (tmp_path / "run/records/report.json").exists() or process.poll() is not None

        wait_for(look, step=0.1)
    assert (tmp_path / "run/models/paper.safetensors").exists()
    assert len(addresses) >= 4  # the scheduler, the dashboard and the workers
    assert {address.ip for address in addresses} == {"127.0.0.1"}


def test_the_dashboard_works_and_only_the_runs_key_opens_the_scheduler(hpcsim, copy):
    folder = copy("reduce")
    with running("reduce", folder) as process:
        wait_for(lambda: has_begun(folder, "reduce"))
        for worker in (workers := ranks(process)):
            worker.send_signal(signal.SIGSTOP)  # keeps the cluster up
        address = json.loads((folder / "dask/scheduler.json").read_text())["address"]
        assert stat.S_IMODE((folder / "dask").stat().st_mode) == 0o700
        assert stat.S_IMODE((folder / "dask/key.pem").stat().st_mode) == 0o600

        status = hpcsim("status", folder).stdout
        assert "reduce   running" in status and "ssh -N -L" in status
        dashboard = status.split("dashboard: ")[1].split()[0]
        assert b"Dask" in urllib.request.build_opener(urllib.request.ProxyHandler({})).open(dashboard).read()

        with Client(address, security=security(folder)) as client:
            assert any(key[0] == "training-skies-ilc" for key in client.who_has())
        trusting = Security.temporary()  # knows the scheduler's certificate, but has a key of its own
        trusting.tls_ca_file = (folder / "dask/certificate.pem").read_text()
        for where, credentials in ((address, trusting), (address.replace("tls", "tcp"), None)):
            with pytest.raises(OSError):
                Client(where, security=credentials, timeout=1)

        for worker in workers:
            worker.send_signal(signal.SIGCONT)
        assert process.wait(120) == 0
    assert not (folder / "dask").exists()
    assert "training-skies-ilc" in (folder / "logs/dask-performance.html").read_text()
