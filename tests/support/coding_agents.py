"""Real coding agents, run with exactly the settings that the member's page gives for them."""

import json
import os
import subprocess
import sys

from tests.support.processes import ROOT
from tests.support.tools import npm_tool

MCP_SERVER = str(ROOT / "tests/support/mcp_server.py")


class Agent:
    """`turn` continues one conversation, and returns what the agent printed."""

    def __init__(self, client, folder):
        tools = client.get("/member/api/settings").json()["tools"]
        self.settings = next(one["text"] for one in tools if one["tool"] == self.name)
        self.home, self.work, self.has_begun = folder / "home", folder / "work", False
        self.home.mkdir()
        self.work.mkdir()
        self.environ = {"PATH": os.environ["PATH"], "HOME": self.home, "LLM_KEY": client.key}
        self.set_up()

    def turn(self, prompt):
        done = subprocess.run(
            self.command(prompt),
            cwd=self.work,
            env=self.environ,
            timeout=180,
            text=True,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        self.has_begun = True
        return done.stdout.strip()


class ClaudeCode(Agent):
    name = "Claude Code"
    offline = (
        *("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY"),
        *("DISABLE_AUTOUPDATER", "DISABLE_ERROR_REPORTING"),
    )

    def set_up(self):
        self.program = npm_tool("claude-code", "@anthropic-ai/claude-code@2.1.358") / "claude"
        self.environ |= dict.fromkeys(self.offline, "1")

    def command(self, prompt):
        servers = {"mcpServers": {"words": {"command": sys.executable, "args": [MCP_SERVER]}}}
        return [
            *("sh", "-c", f'{self.settings}\nexec "$@"', "sh", self.program, "-p", prompt),
            *("--mcp-config", json.dumps(servers), "--allowedTools", "mcp__words"),
            *["--continue"] * self.has_begun,
        ]


class Codex(Agent):
    name = "Codex"
    offline = """
[analytics]
enabled = false
[feedback]
enabled = false
[otel]
exporter = "none"
metrics_exporter = "none"
[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false
"""

    def set_up(self):
        self.program = npm_tool("codex", "@openai/codex@0.177.3") / "codex"
        self.environ["CODEX_HOME"] = self.home
        (self.home / "config.toml").write_text(
            f"check_for_update_on_startup = false\n{self.settings}{self.offline}"
            f"[mcp_servers.words]\ncommand = {json.dumps(sys.executable)}\n"
            f"args = [{json.dumps(MCP_SERVER)}]\nrequired = true\n"
            'default_tools_approval_mode = "approve"\n'
        )

    def command(self, prompt):
        resume = ["resume", "--last"] * self.has_begun
        return [self.program, "exec", "--skip-git-repo-check", *resume, prompt]


class Opencode(Agent):
    name = "opencode"
    offline = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")

    def set_up(self):
        self.program = npm_tool("opencode", "opencode-ai@1.19.5") / "opencode"
        self.environ |= {f"OPENCODE_DISABLE_{name}": "1" for name in self.offline}
        self.environ["npm_config_offline"] = "true"  # else it fetches the types for plugins
        (folder := self.home / ".config/opencode").mkdir(parents=True)
        (folder / "opencode.json").write_text(self.settings)
        server = {"type": "local", "command": [sys.executable, MCP_SERVER]}
        (self.work / "opencode.json").write_text(json.dumps({"mcp": {"words": server}}))

    def command(self, prompt):
        return [self.program, "run", *["--continue"] * self.has_begun, prompt]
