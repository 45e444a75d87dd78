"""How an output is marked up, and the parts that it is parsed into."""

from typing import Literal

from outrider.protocol.base import Record, Tagged

ReasoningName = Literal["none", "think", "always_think"]
ToolsName = Literal[
    "none", "hermes", "llama", "mimo", "glm", "deepseek_v3", "deepseek_v32", "granite", "pythonic"
]


class Tool(Record, frozen=True):
    name: str
    parameters: str  # The JSON schema that values are converted by, without its annotations.


class Markup(Record, frozen=True):
    # "open": the prompt has begun the reasoning. "possible": the output may begin with it.
    reasoning: Literal["none", "possible", "open"]
    tools_name: ToolsName
    tools: tuple[Tool, ...]  # A call to any other is content.

    @staticmethod
    def none() -> "Markup":
        return Markup("none", "none", ())


class Reasoning(Tagged, frozen=True):
    text: str


class Content(Tagged, frozen=True):
    text: str


class CallStart(Tagged, frozen=True):
    """Begins a call. Only `CallArguments` follow, and then one `CallEnd`."""

    name: str


class CallArguments(Tagged, frozen=True):
    """The next piece of the open call's arguments. Joined, the pieces are a JSON object."""

    text: str


class CallEnd(Tagged, frozen=True):
    """Ends the open call."""

    # False: the call was cut off or broke. Its arguments then lack their end, and do not parse.
    complete: bool


CallPart = CallStart | CallArguments | CallEnd
Part = Reasoning | Content | CallPart
