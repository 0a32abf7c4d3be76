"""Each deployment file, through its own program's checker."""

import json
import os
import re
import shutil
import subprocess

import pytest
import yaml

from llm_server.config.settings import GIB
from llm_server.config.source import ConfigSource
from llm_server.launch.engines.ram_cache import flags_for
from tests.support.processes import ROOT
from tests.support.real_engines import gpu_command

DEPLOY = ROOT / "deploy"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_systemd_accepts_the_units_and_rates_them_hardened(need, tmp_path):
    for unit in (DEPLOY / "systemd").iterdir():
        text = unit.read_text().replace("/opt/llm-server/bin/llm-server", shutil.which("true"))
        (tmp_path / unit.name).write_text(text)
    assert "llm-server" not in run(need("systemd-analyze"), "verify", *tmp_path.iterdir()).stderr
    for unit in tmp_path.glob("*.service"):
        run("systemd-analyze", "security", "--offline=true", "--threshold=30", unit)


def test_the_compose_file_and_its_config_agree(monkeypatch, tmp_path):
    if not (compose := shutil.which("docker-compose")):
        pytest.skip("docker-compose is not installed")
    # As the operator does it, but in a copy, so that a developer's own .env is left alone.
    docker = shutil.copytree(DEPLOY / "docker", tmp_path / "deploy" / "docker")
    (tmp_path / "llm_server").symlink_to(ROOT / "llm_server")
    shutil.copy(docker / "env.example", docker / ".env")
    resolved = json.loads(run(compose, "config", "--format", "json", cwd=docker).stdout)
    services = resolved["services"]
    monkeypatch.setenv("DOMAIN", services["llm-server"]["environment"]["DOMAIN"])
    assert resolved["networks"]["front"]["enable_ipv6"]
    launched = gpu_command(tmp_path)
    given = [word for flag in services["vllm"]["command"] for word in flag.split("=")]
    # Only the server is on the engine's network, so no guard is needed there.
    wanted = " ".join(launched[launched.index("--port") + 2 :])
    assert wanted.replace(" --middleware key_guard.KeyGuard", "") in " ".join(given)
    assert "--kv-offloading-size" not in given
    monkeypatch.setenv("RAM_CACHE_GIB", "64")
    with_ram = json.loads(run(compose, "config", "--format", "json", cwd=docker).stdout)
    vllm = with_ram["services"]["vllm"]
    assert " ".join(vllm["command"]).replace("=", " ").endswith(" ".join(flags_for(64 * GIB)))
    assert int(vllm["shm_size"]) > 64 * GIB
    (pacer,) = (one for one in vllm["volumes"] if one["type"] == "bind")
    assert (DEPLOY / pacer["source"] / "vllm_adapter.py").exists()
    assert pacer["target"] == vllm["environment"]["PYTHONPATH"] + "/pacer"
    assert vllm["environment"]["PROMETHEUS_MULTIPROC_DIR"] in vllm["tmpfs"]
    config = ConfigSource(DEPLOY / "docker" / "config" / "llm-server.yaml").load()
    assert config.trusted_proxies == [services["nginx"]["networks"]["front"]["ipv4_address"]]
    edit = services["nginx"]["command"][2].partition(" /site.conf")[0]
    site = run(f"{edit} {DEPLOY}/nginx/llm-server.conf", shell=True).stdout
    assert f"server {services['llm-server']['networks']['front']['ipv4_address']}:5000;" in site
    assert "server_name llm.example.com;" in site


def test_the_compose_files_backup_service_writes_a_backup(stack, tmp_path):
    service = yaml.safe_load((DEPLOY / "docker/compose.yaml").read_text())["services"]["backup"]
    server = stack.server(stack.engine())
    server.key("ada")
    (command,) = service["command"]
    environ = {**os.environ, "LLM_SERVER_CONFIG": str(server.path)}
    once = command.replace("sleep 86400", "break")
    subprocess.run([*service["entrypoint"], once], cwd=tmp_path, env=environ, check=True)
    (saved,) = (tmp_path / "backups").iterdir()
    assert '"ada"' in saved.read_text()


def test_alerts_and_panels_are_valid_and_use_metrics_that_exist(need, stack, member, tmp_path):
    monitoring = DEPLOY / "monitoring"
    panels = json.loads((monitoring / "grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [
        {"record": f"panel:{number}", "expr": query.replace("$__rate_interval", "5m")}
        for number, query in enumerate(queries)
    ]
    (tmp_path / "panels.yaml").write_text(yaml.dump({"groups": [{"name": "a", "rules": rules}]}))
    run(need("promtool"), "check", "rules", monitoring / "alerts.yaml", tmp_path / "panels.yaml")
    exposed = member(stack.server(stack.engine())).get("/metrics").text
    used = re.findall(r"llm_server_\w+", f"{queries} {(monitoring / 'alerts.yaml').read_text()}")
    assert set(used) <= set(re.findall(r"llm_server_\w+", exposed))
