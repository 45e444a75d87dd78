"""Converting the values of a call's arguments to the types that its schema asks for."""

from outrider.markup.errors import Rejected
from outrider.markup.schemas import Schema, parameter_types
from outrider.protocol.markup import Tool


def tool_of(name: str, parameters: Schema) -> Tool:
    """What the parser needs to know of a function. No schema is refused."""
    try:
        return Tool(name, parameter_types(parameters))
    except Rejected:
        return Tool(name, {})
