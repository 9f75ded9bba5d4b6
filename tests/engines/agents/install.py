"""Installs the coding agents from npm into the engines' cache, on first use."""

import platform
from dataclasses import dataclass

from tests.engines.puppet.folder import cached
from tests.engines.rig.cache import cache_folder

MACHINE = platform.machine()
SYSTEM = "linux-" + {"x86_64": "x64", "aarch64": "arm64"}.get(MACHINE, MACHINE)
# An install script may run the agent, which must never run outside its isolation.
NPM_INSTALL = ["npm", "install", "--ignore-scripts", "--no-save", "--no-package-lock", "--no-audit", "--no-fund"]


@dataclass(frozen=True)
class Release:
    """The npm package that holds an agent's native program. The package that users install only launches that."""

    package: str
    version: str
    program: str  # its path in the package

    def folder(self):
        wanted = f"{self.package}@{self.version}"
        prefix = cached(cache_folder() / "agents", wanted, lambda folder: [*NPM_INSTALL, "--prefix", folder, wanted])
        return prefix / "node_modules" / self.package


CODEX = Release("@openai/codex", f"0.177.3-{SYSTEM}", f"vendor/{MACHINE}-unknown-linux-musl/bin/codex")
CLAUDE_CODE = Release(f"@anthropic-ai/claude-code-{SYSTEM}", "2.1.358", "claude")
OPENCODE = Release(f"opencode-{SYSTEM}", "1.19.5", "bin/opencode")
