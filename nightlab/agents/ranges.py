"""The knobs and ranges that program.md offers to `search`."""

import re

import yaml
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from nightlab.agents.knobs import Value
from nightlab.errors import LabError

BLOCK = re.compile(r"^```search *(\w*) *\r?\n(.*?)^```", re.MULTILINE | re.DOTALL | re.IGNORECASE)
FORMS = "{low: 0.01, high: 0.1}, with `log: true` if you like, or {choices: [64, 128]}"


def read_ranges(program: str, device: str, knobs: dict[str, Value]) -> dict[str, BaseDistribution]:
    """The range of each knob that the script has. A block marked `cpu` also serves MPS."""
    named: dict[str, object] = {}
    for only_on, body in BLOCK.findall(program):
        if only_on.lower() in ("", "cuda" if device == "cuda" else "cpu"):
            try:
                named |= {str(name).lower(): spec for name, spec in (yaml.safe_load(body) or {}).items()}
            except (yaml.YAMLError, AttributeError) as error:
                raise LabError(f"The `search` block of program.md must hold `knob: range` lines: {error}") from None
    return {name: _distribution(name, spec, knobs[name]) for name, spec in named.items() if name in knobs}


def _distribution(name: str, spec: object, current: Value) -> BaseDistribution:
    try:
        match spec:
            case {"choices": [*choices], **rest} if not rest and all(isinstance(c, Value) for c in choices):
                # YAML reads 1e-3 as a string.
                return CategoricalDistribution([float(c) if isinstance(current, float) else c for c in choices])
            case {"low": low, "high": high, **rest} if rest.keys() <= {"log"}:
                log = bool(rest.get("log"))
                if all(isinstance(number, int) for number in (low, high, current)):
                    return IntDistribution(low, high, log=log)
                return FloatDistribution(float(low), float(high), log=log)
    except (TypeError, ValueError) as error:
        raise LabError(f"The range of {name} in program.md is not valid: {error}") from None
    raise LabError(f"The range of {name} in program.md is {spec}. Write it as {FORMS}.")
