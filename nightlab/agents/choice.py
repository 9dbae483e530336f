"""The agent that the settings name. They have checked the name."""

from nightlab.agents.agent import Agent
from nightlab.agents.claude import ClaudeAgent
from nightlab.agents.codex import CodexAgent
from nightlab.agents.command import CommandAgent
from nightlab.agents.redaction import Redacted
from nightlab.agents.search import SearchAgent
from nightlab.agents.workshop import Workshop
from nightlab.settings import Settings


def make_agent(settings: Settings, workshop: Workshop) -> Agent:
    kind, _, command = settings.agent.partition(":")
    match kind.strip().lower():
        case "search":
            return SearchAgent(settings.seed)
        case "claude":
            return Redacted(ClaudeAgent(settings, workshop))
        case "codex":
            return Redacted(CodexAgent(settings, workshop))
        case "chat":
            from nightlab.agents.chat import ChatAgent  # openai is slow to import

            return Redacted(ChatAgent(settings))
    return Redacted(CommandAgent(command, settings, workshop))


def shares_device(settings: Settings) -> bool:
    """A model on this machine would slow each edit's run and not the incumbent's repeats, and so bias the verdict."""
    if settings.agent_shares_device is not None or settings.agent.strip().lower() != "chat" or settings.ray:
        return bool(settings.agent_shares_device)
    from nightlab.agents.endpoint import is_loopback

    return (settings.workers or 1) == 1 and is_loopback(settings.chat_url)
