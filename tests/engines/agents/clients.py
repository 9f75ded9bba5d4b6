"""How to set up and start each agent, how its tools read and write a file, and how to read what it prints.

The settings are those of docs/guides/clients.md. The command lines add only what an unattended run needs.
"""

import json
import shlex
from dataclasses import dataclass

from tests.engines.rig import SERVED_NAME

from . import install
from .isolation import HOME, PROXY_URL

KEY = "dummy"
OUTPUT_LIMIT = 8192


@dataclass
class Outcome:
    status: int
    conversation: str  # the agent's own id for it
    last_words: str
    printed: str


class Agent:
    """`context` is the size that the agent is told the model's context has. If it is None, the agent assumes one."""

    async def ask(self, isolation, question, *, context=None, conversation=None):
        """Runs the agent on a question, in a new conversation or in the given one."""
        variables = self.set_up(isolation, context)
        ended = await isolation.run(self.release, self.arguments(question, conversation), variables)
        assert ended.interfaces == ["lo"]
        events = [json.loads(line) for line in ended.output.splitlines() if line.startswith("{")]
        assert events, ended.errors
        conversation, texts = self.read_events(events)
        return Outcome(ended.status, conversation, ["", *texts][-1].strip(), ended.output + ended.errors)


class Codex(Agent):
    name, release, route = "codex", install.CODEX, "/v1/responses"
    asks_for_summary = "CONTEXT CHECKPOINT COMPACTION"

    def set_up(self, isolation, context):
        lines = [
            f'model = "{SERVED_NAME}"',
            'model_provider = "thinkproxy"',
            f"model_context_window = {context}" if context else "",
            "[model_providers.thinkproxy]",
            'name = "thinkproxy"',
            f'base_url = "{PROXY_URL}/v1"',
            'env_key = "THINKPROXY_KEY"',
        ]
        isolation.write(f"{HOME}/.codex/config.toml", "\n".join(lines))
        return {"THINKPROXY_KEY": KEY}

    def arguments(self, question, conversation):
        # Its own sandbox needs a user namespace, which Linux denies to a process with a changed root folder.
        options = ["--json", "--skip-git-repo-check", "--sandbox", "danger-full-access"]
        return ["exec", *options, *(["resume", conversation] if conversation else []), question]

    def read_events(self, events):
        items = [event["item"] for event in events if event["type"] == "item.completed"]
        return events[0]["thread_id"], [item["text"] for item in items if item["type"] == "agent_message"]

    def read(self, path):
        return "exec_command", {"cmd": f"cat {path}"}

    def write(self, path, text):
        return "exec_command", {"cmd": f"printf %s {shlex.quote(text)} > {path}"}


class ClaudeCode(Agent):
    name, release, route = "claude-code", install.CLAUDE_CODE, "/v1/messages"
    asks_for_summary = "Your task is to create a detailed summary"

    def set_up(self, isolation, context):
        return {
            "ANTHROPIC_BASE_URL": PROXY_URL,
            "ANTHROPIC_AUTH_TOKEN": KEY,
            "ANTHROPIC_MODEL": SERVED_NAME,
            **{f"ANTHROPIC_DEFAULT_{size}_MODEL": SERVED_NAME for size in ("HAIKU", "SONNET", "OPUS")},
            **({"CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(context)} if context else {}),
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(OUTPUT_LIMIT),
        }

    def arguments(self, question, conversation):
        options = ["--output-format", "stream-json", "--verbose", "--permission-mode", "acceptEdits"]
        return ["--print", question, *options, *(["--resume", conversation] if conversation else [])]

    def read_events(self, events):
        return events[0]["session_id"], [event.get("result", "") for event in events if event["type"] == "result"]

    def read(self, path):
        return "Read", {"file_path": path}

    def write(self, path, text):
        return "Write", {"file_path": path, "content": text}


class Opencode(Agent):
    release = install.OPENCODE
    asks_for_summary = "anchored summary"

    def __init__(self, api, route, library):
        self.name, self.route, self.library = f"opencode-{api}", route, library

    def set_up(self, isolation, context):
        provider = {
            "npm": self.library,
            "options": {"baseURL": f"{PROXY_URL}/v1", "apiKey": KEY},
            "models": {SERVED_NAME: {"limit": {"context": context, "output": OUTPUT_LIMIT}} if context else {}},
        }
        settings = {"model": f"thinkproxy/{SERVED_NAME}", "provider": {"thinkproxy": provider}}
        isolation.write(f"{HOME}/.config/opencode/opencode.json", json.dumps(settings))
        return {}

    def arguments(self, question, conversation):
        return ["run", "--format", "json", *(["--session", conversation] if conversation else []), question]

    def read_events(self, events):
        return events[0]["sessionID"], [event["part"]["text"] for event in events if event["type"] == "text"]

    def read(self, path):
        return "read", {"filePath": path}

    def write(self, path, text):
        return "write", {"filePath": path, "content": text}


AGENTS = [
    Codex(),
    ClaudeCode(),
    Opencode("chat", "/v1/chat/completions", "@ai-sdk/openai-compatible"),
    Opencode("responses", "/v1/responses", "@ai-sdk/openai"),
    Opencode("messages", "/v1/messages", "@ai-sdk/anthropic"),
]
