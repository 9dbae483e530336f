"""The `claude` agent: Claude Code, with three file tools that reach only the scratch folder."""

import math
import os
from dataclasses import dataclass

from nightlab.agents.agent import Brief, Call, Proposal, Unavailable
from nightlab.agents.checking import CHECK_SECONDS, Busy, checked, is_passing
from nightlab.agents.headless import Event, extra_arguments, find_program, last_event, read_events
from nightlab.agents.prompt import write_prompt
from nightlab.agents.reply import no_edit, starting_script
from nightlab.agents.spending import require, reserve
from nightlab.agents.workshop import Scratch, Workshop, open_scratch
from nightlab.settings import Settings

# Not --bare, which would ignore a subscription's login.
HEADLESS = (
    *("--print", "--output-format", "stream-json", "--verbose", "--no-session-persistence"),
    *("--permission-mode", "acceptEdits", "--permission-prompts", "none"),
    *("--restricted", "--safe-mode", "--strict-mcp-config", "--disable-slash-commands"),
)
OUT_OF_BUDGET = "error_max_budget_usd"
CHECK_DOLLARS = 0.05  # covers its budget and one more request of 1,000 tokens, at $15 a million

# Under a cap. Sizes are in input tokens, since Anthropic's other prices are multiples of that one.
OUTPUT_RATE, CACHE_WRITE_RATE = 5, 2
REPLY_TOKENS, SMALLEST_BUDGET, LARGEST_BUDGET = 32_000, 100_000, 300_000
BOUNDED = {"CLAUDE_CODE_DISABLE_1M_CONTEXT": "1", "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(REPLY_TOKENS)}


@dataclass(frozen=True)
class Tariff:
    token: float  # dollars for one input token
    context: int

    @property
    def margin(self) -> float:
        """The dearest possible request: --max-budget-usd stops only after the one that passes it."""
        return self.token * (CACHE_WRITE_RATE * self.context + OUTPUT_RATE * REPLY_TOKENS)

    @property
    def smallest_call(self) -> float:
        return self.margin + self.token * SMALLEST_BUDGET


class ClaudeAgent:
    name = "claude"

    def __init__(self, settings: Settings, workshop: Workshop) -> None:
        self._settings, self._workshop = settings, workshop
        self._options = [
            *(["--model", settings.model] if settings.model else []),
            *(["--effort", settings.effort] if settings.effort else []),
            *extra_arguments(settings),
        ]
        self._tariff: Tariff | None = None

    def check(self, program: str, script: bytes, device: str, call: Call) -> str:
        plan = "Claude Code edits a scratch copy of the lab, and can run no commands."
        return checked(self.name, lambda: self._greet(call), plan)

    def propose(self, brief: Brief, call: Call) -> Proposal:
        options, env, worst = ["--tools", "Read,Edit,Write"], {}, 0.0
        if math.isfinite(call.allowance):
            allowance = call.allowance - (0 if self._tariff else self._greet(call))  # it was busy at the check
            assert self._tariff
            require(call, self._tariff.smallest_call)
            worst = min(allowance, self._tariff.margin + self._tariff.token * LARGEST_BUDGET)
            options, env = [*options, "--max-budget-usd", f"{worst - self._tariff.margin:.6f}"], BOUNDED
        with open_scratch() as scratch:
            scratch.fill(self._workshop, starting_script(brief))
            result = self._run(scratch, options, env, write_prompt(brief), self._settings.agent_limit, call, worst)
            if result.get("is_error"):
                return no_edit(brief, f"it was stopped before it had finished. {_complaint(result)}")
            return scratch.take_edit(brief, result.get("result") or "")

    def _greet(self, call: Call) -> float:
        """Makes the smallest request, which also shows the model's price. Returns its cost."""
        options = ["--tools", "", "--system-prompt", "Reply OK.", "--max-turns", "1", "--max-budget-usd", "0.02"]
        env = BOUNDED | {
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "128",
            "CLAUDE_CODE_MAX_RETRIES": "1",
            "DISABLE_PROMPT_CACHING": "1",
        }
        with open_scratch() as scratch:
            result = self._run(scratch, options, env, "Reply OK.", CHECK_SECONDS, call, CHECK_DOLLARS)
        spent = float(result.get("total_cost_usd") or 0)
        if self._settings.max_cost or math.isfinite(call.allowance):
            self._tariff = _tariff_in(result)
            require(call, spent + self._tariff.smallest_call)
        return spent

    def _run(
        self,
        scratch: Scratch,
        options: list[str],
        env: dict[str, str],
        prompt: str,
        limit: float,
        call: Call,
        worst: float,
    ) -> Event:
        command = [find_program("claude", "@anthropic-ai/claude-code"), *HEADLESS, *self._options, *options]
        retries = {"CLAUDE_CODE_MAX_RETRIES": os.environ.get("CLAUDE_CODE_MAX_RETRIES", "3")}  # the loop has its own
        settle = reserve(call, worst)
        ended = scratch.run(command, prompt, limit, call, retries | env)
        events = read_events(ended.output)
        result = last_event(events, "result")
        if "total_cost_usd" in result:
            settle(result["total_cost_usd"])
        elif not events and ended.status == 1:  # it refused its arguments
            settle(0)
        if not result or "Unknown --effort" in ended.errors:
            raise Unavailable(ended.complaint)
        if result.get("is_error") and result.get("subtype") not in (OUT_OF_BUDGET, "error_max_turns"):
            quota = last_event(events, "rate_limit_event").get("rate_limit_info", {})
            if quota.get("status") == "rejected":
                raise Busy(_complaint(result), quota.get("resetsAt"))
            raise (Busy if is_passing(result.get("api_error_status")) else Unavailable)(_complaint(result))
        return result


def _complaint(result: Event) -> str:
    return result.get("result") or " ".join(result.get("errors", []))


def _tariff_in(result: Event) -> Tariff:
    tariffs = [
        Tariff(used["costUSD"] / (used["inputTokens"] + OUTPUT_RATE * used["outputTokens"]), used["contextWindow"])
        for used in result.get("modelUsage", {}).values()
        if all(used.get(name) for name in ("costUSD", "inputTokens", "outputTokens", "contextWindow"))
    ]
    if not tariffs:
        raise Unavailable("It reports no cost for this model, so max_cost can't be enforced.")
    return max(tariffs, key=lambda tariff: tariff.margin)
