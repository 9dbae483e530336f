"""The agent that the settings name."""

from nightlab.agents.agent import Agent
from nightlab.agents.claude import ClaudeAgent
from nightlab.agents.codex import CodexAgent
from nightlab.agents.command import CommandAgent
from nightlab.agents.redaction import Redacted
from nightlab.agents.workshop import Workshop
from nightlab.errors import LabError
from nightlab.settings import Settings


def make_agent(settings: Settings, workshop: Workshop) -> Agent:
    kind, colon, command = settings.agent.partition(":")
    match kind.strip().lower() + colon:
        case "search":
            from nightlab.agents.search import SearchAgent  # Optuna is slow to import

            return SearchAgent(settings.seed)
        case "claude":
            return Redacted(ClaudeAgent(settings, workshop))
        case "codex":
            return Redacted(CodexAgent(settings, workshop))
        case "chat":
            from nightlab.agents.chat import ChatAgent  # and so is openai

            return Redacted(ChatAgent(settings))
        case "cmd:":
            return Redacted(CommandAgent(command, settings, workshop))
    raise LabError(f"There is no agent {kind + colon!r}. Choose search, claude, codex, chat or cmd:COMMAND.")
