"""The knobs and ranges that program.md offers to `search`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

import yaml

from nightlab.agents.knobs import Value
from nightlab.errors import LabError

BLOCK = re.compile(r"^```search *(\w*) *\r?\n(.*?)^```", re.MULTILINE | re.DOTALL | re.IGNORECASE)
EXPONENT_FORM = re.compile(r"[-+]?[\d.]+e[-+]?\d+", re.IGNORECASE)  # YAML reads 1e-3 as a string
FORMS = "{low: 0.01, high: 0.1}, with `log: true` if you like, or {choices: [64, 128]}"
STEPS = 100  # across a range: noise hides any finer difference
MOST_KNOBS = 40
MOST_CHOICES = 50


@dataclass(frozen=True)
class Span:
    low: float
    high: float
    log: bool
    is_whole: bool
    is_ordered = True

    def position(self, value: Value) -> float:
        """0 at the low end, and 1 at the high. A value outside is at most half a range away."""
        if isinstance(value, str) or (self.log and value <= 0):
            return -0.5
        low, high, at = (math.log(each) if self.log else each for each in (self.low, self.high, value))
        return min(max((at - low) / (high - low), -0.5), 1.5)

    @cached_property
    def ladder(self) -> tuple[Value, ...]:
        inside = (self._shortest(step / STEPS) for step in range(1, STEPS))
        return tuple(round(each) if self.is_whole else each for each in (self.low, *inside, self.high))

    def _shortest(self, position: float) -> float:
        """The number with the fewest digits within half a step of this position."""
        exact = (
            self.low * (self.high / self.low) ** position if self.log else self.low + (self.high - self.low) * position
        )
        rounded = (float(f"{exact:.{digits}g}") for digits in range(1, 17))
        return next((each for each in rounded if abs(self.position(each) - position) <= 0.5 / STEPS), exact)


@dataclass(frozen=True)
class Choices:
    values: tuple[Value, ...]  # sorted, if all are numbers

    @property
    def is_ordered(self) -> bool:
        return len(self.values) > 2 and not any(isinstance(each, str) for each in self.values)

    @property
    def ladder(self) -> tuple[Value, ...]:
        return tuple(self.values[round(step / STEPS * (len(self.values) - 1))] for step in range(STEPS + 1))

    def position(self, value: Value) -> float:
        """By rank, from 0 to 1. A number that is not on offer lies halfway between its neighbours."""
        last = max(1, len(self.values) - 1)
        if value in self.values:
            return self.values.index(value) / last
        if isinstance(value, str) or not self.is_ordered:
            return -0.5
        return (sum(float(each) < value for each in self.values) - 0.5) / last


Range = Span | Choices  # its ladder is the value at each step, from one end to the other


def read_ranges(program: str, device: str, knobs: Mapping[str, Value]) -> dict[str, Range]:
    """The range of each knob that the script has. A block marked `cpu` also serves MPS."""
    named = _specifications(program, "cuda" if device == "cuda" else "cpu")
    ranges = {name: _range(name, spec, knobs[name]) for name, spec in named.items() if name in knobs}
    if len(ranges) > MOST_KNOBS:
        raise LabError(f"program.md offers `search` {len(ranges)} knobs. It can tune {MOST_KNOBS} at most.")
    return ranges


@lru_cache(maxsize=4)
def _specifications(program: str, device: str) -> Mapping[str, object]:
    named: dict[str, object] = {}
    for only_on, body in BLOCK.findall(program):
        if only_on.lower() in ("", device):
            try:
                named |= {str(name).lower(): spec for name, spec in (yaml.safe_load(body) or {}).items()}
            except (yaml.YAMLError, AttributeError, ValueError) as error:
                raise LabError(f"The `search` block of program.md must hold `knob: range` lines: {error}") from None
    return named


def _range(name: str, spec: object, current: Value) -> Range:
    try:
        match spec:
            case {"choices": [_, *_] as choices, **rest} if not rest and all(isinstance(c, Value) for c in choices):
                return _choices(choices, current)
            case {"low": low, "high": high, **rest} if rest.keys() <= {"log"}:
                if isinstance(current, str | bool):
                    raise ValueError(f"its value, {current!r}, is not a number, so it needs `choices`")
                is_whole = all(isinstance(number, int) for number in (low, high, current))
                return _span(_number(low), _number(high), bool(rest.get("log")), is_whole)
    except (TypeError, ValueError, OverflowError) as error:
        raise LabError(f"The range of {name} in program.md is not valid: {error}.") from None
    raise LabError(f"The range of {name} in program.md is {spec}. Write it as {FORMS}.")


def _number(given: Value) -> float:
    if not abs(number := float(given)) < 1e100:
        raise ValueError(f"{given} is too large, or not a number")
    return number


def _choices(given: list[Value], current: Value) -> Choices:
    if len(given) > MOST_CHOICES:
        raise ValueError(f"it has more than {MOST_CHOICES} choices")
    values = dict.fromkeys(_like(current, each) for each in given)
    return Choices(tuple(values if any(isinstance(each, str) for each in values) else sorted(values)))


def _like(current: Value, choice: Value) -> Value:
    is_misread = isinstance(choice, str) and not isinstance(current, str) and EXPONENT_FORM.fullmatch(choice)
    return _number(choice) if is_misread or (isinstance(current, float) and not isinstance(choice, str)) else choice


@lru_cache(maxsize=4 * MOST_KNOBS)  # so that its ladder is worked out once
def _span(low: float, high: float, log: bool, is_whole: bool) -> Range:
    if low > high:
        raise ValueError("low is above high")
    if log and low <= 0:
        raise ValueError("with `log: true`, low must be above 0")
    return Span(low, high, log, is_whole) if low < high else Choices((round(low) if is_whole else low,))
