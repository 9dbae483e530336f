"""The `chat` agent: one request for each edit, to any OpenAI-compatible server."""

import json
import math
import os
import re
from typing import Any
from urllib.parse import urlsplit

from nightlab.agents import schema
from nightlab.agents.agent import Brief, Call, Proposal, Unavailable
from nightlab.agents.checking import CHECK_SECONDS, checked
from nightlab.agents.edits import ask_for_edits, proposal_from_blocks
from nightlab.agents.endpoint import Completion, TooLong, Unserved, complete
from nightlab.agents.prompt import write_prompt
from nightlab.agents.reply import no_edit, starting_script
from nightlab.agents.spending import cost_of, reserve
from nightlab.errors import LabError
from nightlab.settings import Settings

REPLY_TOKENS, SHORTEST_REPLY, CHECK_TOKENS = 16_384, 1024, 16
TEMPLATE_TOKENS = 500  # what a server may wrap around the prompt
SHRINK_STEP, MOST_SHRUNK = 4, 16
OUR_FIELDS = {"model", "messages", "n", "stream", "max_completion_tokens", "response_format"}
WORD = re.compile(r"[A-Za-z]+")  # each is one token or more
LIMIT_REFUSED = re.compile(r"answered 4(00|22):.*max_(completion_)?tokens", re.DOTALL)
SCHEMA_REFUSED = re.compile(r"answered (400|422|501):")
MORE_CONTEXT = "Give the model a longer context (llama.cpp: -c, Ollama: OLLAMA_CONTEXT_LENGTH)"


class ChatAgent:
    name = "chat"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._fields = _extra_fields(settings)
        # The rest adapts to the server. Ollama ignores max_completion_tokens, so that one is only a second choice.
        self._reply_tokens: int = self._fields.pop("max_tokens", REPLY_TOKENS)
        self._limit_field = "max_tokens"
        self._shrink = 1
        self._needs_schema, self._allows_schema = False, True

    def check(self, program: str, script: bytes, device: str, call: Call) -> str:
        settings = self._settings
        _check_url(settings.chat_url)
        if not settings.model:
            raise LabError("The agent `chat` needs a model. Set `model` to a name that the server knows.")
        if not re.fullmatch(r"\s*[!-~]*\s*", os.environ.get("OPENAI_API_KEY", "")):
            raise LabError("OPENAI_API_KEY holds a character that no key has. Copy it again.")
        if settings.max_cost and None in (settings.input_price, settings.output_price):
            raise LabError("A chat server reports no cost, so max_cost needs input_price and output_price.")
        plan = f"It asks {settings.model} at {settings.chat_url} for each edit."
        return checked(self.name, lambda: self._greet(call), plan)

    def propose(self, brief: Brief, call: Call) -> Proposal:
        prompt, completion = self._ask_for_edit(brief, call)
        choice = completion.choices[0]
        if choice.finish_reason == "length":  # a later block may be missing, and half an edit is no edit
            proposal = no_edit(brief, "the reply was cut off at the token limit, so answer more briefly")
        elif not choice.message.content:
            proposal = no_edit(brief, f"the reply was empty; finish_reason {choice.finish_reason}")
        else:
            proposal = proposal_from_blocks(brief, schema.as_blocks(choice.message.content))
        self._needs_schema = bool(choice.message.content) and proposal.script == starting_script(brief)
        read = completion.usage.prompt_tokens if completion.usage else 0
        if 0 < read < 0.9 * len(WORD.findall(prompt)):  # Ollama drops what doesn't fit, and doesn't say so
            self._shrink = min(self._shrink * SHRINK_STEP, MOST_SHRUNK)
            if proposal.script == starting_script(brief):
                return no_edit(brief, f"the server read only {read} tokens of the prompt. {MORE_CONTEXT}")
        return proposal

    def _greet(self, call: Call) -> None:
        try:
            self._ask("Reply OK.", CHECK_TOKENS, CHECK_SECONDS, call, {})
        except Unavailable as error:
            if "output limit was reached" not in str(error):  # how some reasoning models end a short reply
                raise

    def _ask_for_edit(self, brief: Brief, call: Call) -> tuple[str, Completion]:
        shrink, tokens = self._shrink, self._reply_tokens
        while True:
            is_held = self._needs_schema and self._allows_schema
            form = {"response_format": schema.response_format(starting_script(brief))} if is_held else {}
            prompt = write_prompt(brief, ask_for_edits(brief, schema.HOW) if form else ask_for_edits(brief), shrink)
            try:
                affordable = self._affordable(prompt + json.dumps(form), tokens, call)
                completion = self._ask(prompt, affordable, self._settings.agent_limit, call, form)
            except TooLong as error:
                if shrink == MOST_SHRUNK:
                    raise Unavailable(f"Even the shortest prompt is too long. {MORE_CONTEXT}. {error}") from None
                # Some servers count the reply's limit against the context too.
                shrink, tokens = shrink * SHRINK_STEP, max(tokens // SHRINK_STEP, min(tokens, SHORTEST_REPLY))
            except Unavailable as error:
                if LIMIT_REFUSED.search(str(error)) and tokens > SHORTEST_REPLY:
                    tokens //= 2  # more than this model can write
                elif form and SCHEMA_REFUSED.search(str(error)):
                    self._allows_schema = False
                else:
                    raise
            else:
                self._shrink, self._reply_tokens = shrink, tokens
                return prompt, completion

    def _affordable(self, prompt: str, tokens: int, call: Call) -> int:
        if math.isinf(call.allowance) or not self._settings.output_price:
            return tokens
        room = (call.allowance - self._worst(prompt, 0)) / cost_of(self._settings, 0, 1)
        return min(tokens, max(int(room) - 1, SHORTEST_REPLY))

    def _worst(self, prompt: str, tokens: int) -> float:
        """No token is shorter than a byte."""
        return cost_of(self._settings, len(prompt.encode()) + TEMPLATE_TOKENS, tokens)

    def _ask(self, prompt: str, tokens: int, limit: float, call: Call, form: dict[str, Any]) -> Completion:
        field, worst = self._limit_field, self._worst(prompt + json.dumps(form), tokens)
        body = {"model": self._settings.model, "messages": [{"role": "user", "content": prompt}], field: tokens}
        settle = reserve(call, worst)
        try:
            completion = complete(self._settings.chat_url, self._fields | form | body, limit, call)
        except Unserved as unserved:
            settle(0)
            if field == "max_tokens" and re.search(r"(?i)use\W+max_completion_tokens", str(unserved.failure)):
                self._limit_field = "max_completion_tokens"
                return self._ask(prompt, tokens, limit, call, form)
            raise unserved.failure from None
        if (usage := completion.usage) and usage.prompt_tokens:
            # Some servers count reasoning in the total alone.
            written = max(usage.completion_tokens, usage.total_tokens - usage.prompt_tokens)
            settle(cost_of(self._settings, usage.prompt_tokens, written))
        else:
            settle(worst)
        return completion


def _extra_fields(settings: Settings) -> dict[str, Any]:
    try:
        fields = json.loads(settings.agent_args or "{}")
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise LabError('For the agent `chat`, agent_args is a JSON object, such as {"temperature": 0.7}.')
    if taken := OUR_FIELDS & fields.keys():
        raise LabError(f"agent_args can't set {', '.join(sorted(taken))}. The limit on a reply is max_tokens.")
    if type(tokens := fields.get("max_tokens", REPLY_TOKENS)) is not int or tokens < 1:
        raise LabError("max_tokens in agent_args must be a whole number above 0.")
    return ({"reasoning_effort": settings.effort} if settings.effort else {}) | fields


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise LabError(f"chat_url is {url!r}. Write it like http://127.0.0.1:8080/v1.")
