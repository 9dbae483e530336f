"""The `codex` agent: Codex with no shell, answering with edit blocks.

Its own file tool writes through bubblewrap, which can't start in a default container or under Landlock. It then
changes nothing and still exits with 0. Blocks in the reply work everywhere, with the sandbox left on.
"""

import json
import re
from datetime import datetime, timedelta

from nightlab.agents.agent import Brief, Call, Proposal, Unavailable
from nightlab.agents.checking import CHECK_SECONDS, Busy, checked
from nightlab.agents.edits import ask_for_edits, proposal_from_blocks
from nightlab.agents.headless import extra_arguments, find_program, last_event, read_events
from nightlab.agents.prompt import write_prompt
from nightlab.agents.reply import starting_script
from nightlab.agents.spending import cost_of
from nightlab.agents.workshop import Scratch, Workshop, open_scratch
from nightlab.errors import LabError
from nightlab.settings import Settings

HEADLESS = ("exec", "--json", "--ephemeral", "--skip-git-repo-check", "--ignore-rules", "--sandbox", "workspace-write")
FEATURES_OFF = (
    *("shell_tool", "shell_snapshot", "hooks", "plugins", "apps", "browser_use", "computer_use", "multi_agent"),
    *("image_generation", "view_image", "goals", "sleep_tool", "unbounded_connection_retries"),
)
# Through --config, which passes over a name that this version lacks, where --disable would fail.
CONFIG = {
    "approval_policy": "never",
    "web_search": "disabled",
    "agents.enabled": False,
    "sandbox_workspace_write.exclude_slash_tmp": True,
    **{f"features.{name}": False for name in FEATURES_OFF},
}
PASSING = re.compile(r"usage limit|rate limit|high demand|at capacity|overloaded|status:? (429|5\d\d)", re.IGNORECASE)
RESET = re.compile(r"try again at (?:(\w{3} \d+)\w\w, (\d{4}) )?(\d+):(\d\d) ([AP])M", re.IGNORECASE)


class CodexAgent:
    name = "codex"

    def __init__(self, settings: Settings, workshop: Workshop) -> None:
        self._settings, self._workshop = settings, workshop
        config = CONFIG | ({"model_reasoning_effort": settings.effort} if settings.effort else {})
        self._options = [
            *(f"--config={name}={json.dumps(value)}" for name, value in config.items()),
            *(["--model", settings.model] if settings.model else []),
            *extra_arguments(settings),
        ]

    def check(self, program: str, script: bytes, device: str, call: Call) -> str:
        if self._settings.max_cost:
            raise LabError(
                "Codex has no limit on what one call spends, so max_cost can't be enforced. "
                "Leave it out, or use the agent `chat` with the same model."
            )
        plan = "Codex proposes edits from a scratch copy of the lab, and can run no commands."
        with open_scratch() as scratch:
            return checked(self.name, lambda: self._run(scratch, "Reply OK.", CHECK_SECONDS, call), plan)

    def propose(self, brief: Brief, call: Call) -> Proposal:
        with open_scratch() as scratch:
            scratch.fill(self._workshop, starting_script(brief))
            reply = self._run(scratch, write_prompt(brief, ask_for_edits(brief)), self._settings.agent_limit, call)
            in_place = scratch.take_edit(brief, reply)
        return proposal_from_blocks(brief, reply) if in_place.script == starting_script(brief) else in_place

    def _run(self, scratch: Scratch, prompt: str, limit: float, call: Call) -> str:
        command = [*self._workshop.launcher(), find_program("codex", "@openai/codex"), *HEADLESS, *self._options, "-"]
        ended = scratch.run(command, prompt, limit, call)
        events = read_events(ended.output)
        usage = last_event(events, "turn.completed").get("usage", {})
        if spent := cost_of(self._settings, usage.get("input_tokens", 0), usage.get("output_tokens", 0)):
            call.charge(spent)
        if failed := last_event(events, "turn.failed"):
            message = failed["error"]["message"]
            raise (
                Busy(message, reset_time(message, datetime.now())) if PASSING.search(message) else Unavailable(message)
            )
        if ended.status:
            raise Unavailable(ended.complaint)
        items = [event["item"] for event in events if event.get("type") == "item.completed"]
        return str(last_event(items, "agent_message").get("text", ""))


def reset_time(message: str, now: datetime) -> float | None:
    """Codex gives it in local time, to the minute, and with a date unless it is today."""
    if not (found := RESET.search(message)):
        return None
    day, year, hour, minute, half = found.groups()
    date = datetime.strptime(f"{day} {year}", "%b %d %Y") if day else now
    moment = date.replace(hour=int(hour) % 12 + 12 * (half.upper() == "P"), minute=int(minute), second=0, microsecond=0)
    return (moment + timedelta(minutes=1)).timestamp()
