import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import ROOT
from tests.support.real_engines import make_model_file


@pytest.mark.timeout(1800)
def test_petals_own_client_with_no_network_but_loopback(need, tmp_path):
    """Petals and hivemind reach out by default, so they get no way to."""
    env = {**os.environ, "PETALS_FOLDER": make_model_file("folder", tmp_path / "smol")}
    isolated = [need("unshare"), "--net", *["--map-root-user"] * bool(os.geteuid())]
    isolated += ["sh", "-c", f'{need("ip")} link set lo up && exec "$@"', "sh"]
    tests = [sys.executable, "-m", "pytest", "-q", "--real", Path(__file__).parent / "isolated.py"]
    command = [*isolated, *tests, "--tb=short", "--basetemp", tmp_path / "inner"]
    for _ in range(2):
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        # Rarely, Petals' client hangs before it has opened a session. We restart it, but the tests
        # that ran meanwhile have failed. Only that is worth a second try.
        logs = (tmp_path / "inner").glob("stack0/*/log")
        if not (done.returncode and any("stopped making" in log.read_text() for log in logs)):
            break
    assert done.returncode == 0, done.stdout[-12000:] + done.stderr
