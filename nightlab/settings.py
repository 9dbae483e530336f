"""Settings: a flag, else NIGHTLAB_<NAME>, else lab.yaml, else the default."""

import difflib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nightlab.decoding import read_text
from nightlab.errors import LabError

NAMED_DATA = ("builtin", "climbmix", "tinystories")
NAMED_AGENTS = ("search", "claude", "codex", "chat")
SWITCH = {"true": "on", "yes": "on", "1": "on", "false": "off", "no": "off", "0": "off"}
FORMAT_VERSION = 1

Vocabulary = Annotated[int, Field(ge=260, le=65_536)] | Literal["bytes"]


class Settings(BaseModel):
    """None leaves the choice to the device's profile."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    version: int = Field(FORMAT_VERSION, ge=1, le=FORMAT_VERSION)
    budget: float = Field(300, gt=0, le=86_400)
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    data: str | None = Field(None, min_length=1)
    context: int | None = Field(None, ge=16, le=32_768)
    vocabulary: Vocabulary = 8192
    text_column: str | None = Field(None, min_length=1)
    num_shards: int = Field(10, ge=1, le=6542)
    download_workers: int = Field(8, ge=1, le=64)
    seed: int | None = Field(None, ge=0, lt=2**32)
    cache: Path = Field(default_factory=lambda: Path("~/.cache/nightlab").expanduser())
    startup_limit: float = Field(600, gt=0, le=86_400)
    scoring_limit: float = Field(600, gt=0, le=86_400)
    sandbox: Literal["on", "off"] = "on"
    memory_limit: float | None = Field(None, gt=0)  # GB
    disk_limit: float = Field(20, gt=0)  # GB
    line_price: float = Field(0.00002, ge=0, le=1)  # bits per byte
    agent: str = "search"
    model: str | None = None
    effort: str | None = None
    agent_args: str = ""
    chat_url: str = "https://api.openai.com/v1"
    agent_shares_device: bool | None = None
    input_price: float | None = Field(None, ge=0)  # dollars for a million tokens
    output_price: float | None = Field(None, ge=0)
    max_cost: float | None = Field(None, gt=0)  # dollars
    agent_limit: float = Field(1800, gt=0, le=86_400)
    workers: int | None = Field(None, ge=1, le=4096)
    worker_cores: int | None = Field(None, ge=1)
    ray: str | None = Field(None, min_length=1)


def load_settings(lab: Path, **flags: object) -> Settings:
    """The settings that hold in the folder `lab`. A flag that is None was not given."""
    file = lab / "lab.yaml"
    given: dict[str, tuple[object, str, Path]]  # each value, where it came from, and what its paths start from
    given = {name: (value, f"{name} in {file}", lab) for name, value in _read_file(file).items()}
    for name in Settings.model_fields.keys() - {"version"}:
        variable = f"NIGHTLAB_{name.upper()}"
        if text := os.environ.get(variable):
            given[name] = (text, variable, Path.cwd())
        if flags.get(name) is not None:
            given[name] = (flags[name], "--" + name.replace("_", "-"), Path.cwd())
    try:
        settings = Settings(**{name: _normal(name, value, base) for name, (value, _, base) in given.items()})
    except ValidationError as error:
        value, origin, _ = given[name := str(error.errors()[0]["loc"][0])]
        wanted = ", or ".join(problem["msg"].lower() for problem in error.errors() if problem["loc"][0] == name)
        choices = [each for each in get_args(Settings.model_fields[name].annotation) if isinstance(each, str)]
        raise LabError(f"{origin} is {value!r}: {wanted}.{_nearest(value, choices)}") from None
    if (agent := settings.agent.strip().lower()) not in NAMED_AGENTS and not re.match(r"cmd\s*:", agent):
        advice = f"Choose {', '.join(NAMED_AGENTS)} or cmd:COMMAND.{_nearest(agent, NAMED_AGENTS)}"
        raise LabError(f"{given['agent'][1]}: there is no agent {settings.agent!r}. {advice}")
    if settings.data and settings.data not in NAMED_DATA and not (path := Path(settings.data)).exists():
        value, origin, _ = given["data"]
        choices = [*NAMED_DATA, *(each.name for each in path.parent.glob("*"))]
        raise LabError(f"{origin} is {value!r}, and there is no {path}.{_nearest(path.name, choices)}")
    return settings


def _nearest(value: object, choices: Iterable[str], likeness: float = 0.5) -> str:
    close = difflib.get_close_matches(str(value).lower(), list(choices), n=1, cutoff=likeness)
    return f" Did you mean {close[0]!r}?" if close else ""


def _normal(name: str, value: object, base: Path) -> Any:
    """Names in any letter case, and paths that mean the same from any folder."""
    if not isinstance(value, str | Path) or not value:
        return value
    if name == "sandbox":
        return SWITCH.get(str(value).lower(), str(value).lower())
    if name in ("device", "vocabulary") or (name == "data" and str(value).lower() in NAMED_DATA):
        return str(value).lower()
    # Path.expanduser raises on a name like `~notes`.
    return str((base / os.path.expanduser(value)).resolve()) if name in ("data", "cache") else value  # noqa: PTH111


def _read_file(file: Path) -> dict[str, object]:
    if not file.exists():
        return {}
    try:
        # Everything stays a string for pydantic to parse: YAML would read `010` as 8 and `no` as False.
        tree = yaml.compose(read_text(file), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise LabError(f"{file} is not valid YAML: {error}") from None
    if tree is None:
        return {}
    if not isinstance(tree, yaml.MappingNode):
        raise LabError(f"{file} must hold lines of the form `name: value`.")
    values: dict[str, object] = {}
    for key, node in tree.value:
        name, where = str(key.value).lower().replace("-", "_"), f"{file}, line {key.start_mark.line + 1}"
        if name not in Settings.model_fields:
            raise LabError(f"{where}: there is no setting {key.value!r}.{_nearest(name, Settings.model_fields, 0)}")
        if name in values:
            raise LabError(f"{where}: {name} is set twice.")
        if not isinstance(node, yaml.ScalarNode):
            raise LabError(f"{where}: {name} takes a single value.")
        values[name] = node.value
    return {name: value for name, value in values.items() if str(value).lower() not in ("", "null", "~")}
