"""The real agents, pointed at a mock model server and cut off from the user's logins.

with mock_claude(tmp_path, claude_edits([("lr = 1", "lr = 2", "double lr")])) as server:
    ...  # os.environ, which any child inherits, now leads `claude` to the server
"""

import json
import os
import shutil
from contextlib import contextmanager

import pytest
from mock_servers import Say, Use, model_server

KEY = "mock-key-0123456789"
needs_claude = pytest.mark.skipif(not shutil.which("claude"), reason="Claude Code is not installed")
needs_codex = pytest.mark.skipif(not shutil.which("codex"), reason="Codex is not installed")


@contextmanager
def _isolated(folder, answer):
    home = folder / "agent-home"
    home.mkdir(exist_ok=True)
    with model_server(answer) as server, pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("ANTHROPIC", "CLAUDE", "OPENAI", "CODEX", "XDG_")) or name.upper().endswith("_PROXY"):
                patch.delenv(name)
        patch.setenv("HOME", str(home))
        yield server, patch, home


@contextmanager
def mock_claude(folder, answer, login="ANTHROPIC_API_KEY"):
    """With login="CLAUDE_CODE_OAUTH_TOKEN", it acts as it does for a subscriber."""
    with _isolated(folder, answer) as (server, patch, home):
        patch.setenv("ANTHROPIC_BASE_URL", server.url)
        patch.setenv("CLAUDE_CONFIG_DIR", str(home))
        patch.setenv("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1")
        patch.setenv("CLAUDE_CODE_MAX_RETRIES", "0")
        patch.setenv(login, KEY)
        yield server


@contextmanager
def mock_codex(folder, answer):
    """Codex ignores OPENAI_BASE_URL: only a provider in its config.toml keeps it from the real service."""
    with _isolated(folder, answer) as (server, patch, home):
        (home / "config.toml").write_text(f"""
            model_provider = "mock"
            check_for_update_on_startup = false
            cli_auth_credentials_store = "file"
            analytics.enabled = false
            features.plugins = false
            [model_providers.mock]
            name = "mock"
            base_url = "{server.url}/v1"
            env_key = "MOCK_API_KEY"
            wire_api = "responses"
            request_max_retries = 0
            stream_max_retries = 0
        """)
        patch.setenv("CODEX_HOME", str(home))
        patch.setenv("MOCK_API_KEY", KEY)
        yield server


@contextmanager
def mock_chat(folder, answer):
    with _isolated(folder, answer) as (server, patch, _):
        patch.setenv("NIGHTLAB_CHAT_URL", f"{server.url}/v1")
        patch.setenv("NIGHTLAB_MODEL", "mock")
        patch.setenv("NIGHTLAB_AGENT_SHARES_DEVICE", "no")
        patch.setenv("OPENAI_API_KEY", KEY)
        yield server


def is_greeting(request):
    """The request that an agent's check makes."""
    return "Reply OK." in json.dumps(request)


def in_turn(*answers):
    """Greets, then gives each answer once, and the last one from then on."""
    left = list(answers)
    return lambda request: Say("OK", (20, 2)) if is_greeting(request) else left.pop(0) if len(left) > 1 else left[0]


def block(old, new):
    return f"<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE\n"


def block_edits(edits):
    """For codex and chat: one (old, new, description) for each proposal."""
    return in_turn(*(Say(f"{block(old, new)}Change: {said}", (20_000, 100)) for old, new, said in edits))


def claude_edits(edits):
    """One (old, new, description) for each proposal, made with Claude Code's own tools."""
    left, current = list(edits), None

    def answer(request):
        nonlocal current
        if is_greeting(request):
            return Say("OK", (20, 2))
        turn = sum(message["role"] == "assistant" for message in request["messages"])
        if turn == 0:
            current = left.pop(0) if len(left) > 1 else left[0]
        old, new, said = current
        edit = Use("Edit", {"file_path": "train.py", "old_string": old, "new_string": new})
        return [Use("Read", {"file_path": "train.py"}), edit, Say(f"Change: {said}")][turn]

    return answer
