"""Twenty schemas, each with a request that it suits."""


def record(**properties):
    required = list(properties)
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def text(most):
    return {"type": "string", "maxLength": most}


def whole(least, most):
    return {"type": "integer", "minimum": least, "maximum": most}


def some(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


BOOLEAN = {"type": "boolean"}
TREE = {"$defs": {"node": record(id=whole(0, 9), kids=some({"$ref": "#/$defs/node"}, 0, 1))}}
SCHEMAS = {
    "A person": record(name=text(12), age=whole(0, 120)),
    "A colour": {"enum": ["red", "green", "light blue", None, 7]},
    "Is it raining": BOOLEAN,
    "A temperature": record(celsius={"type": "number", "minimum": -50, "maximum": 60}),
    "Some dice rolls": some(whole(1, 6), 2, 5),
    "A date": {"type": "string", "format": "date"},
    "A postcode": record(code={"type": "string", "pattern": "^[A-Z]{2}[0-9]{2}$"}),
    "An address": record(place=record(city=text(10), flat=BOOLEAN)),
    "A version": record(kind={"const": "naïve ✓"}, major=whole(0, 99)),
    "A name or a number": {"anyOf": [text(8), whole(-9, 9)]},
    "A nickname, if any": record(nickname={"type": ["string", "null"], "maxLength": 8}),
    "A point": {"type": "array", "prefixItems": [whole(0, 99), BOOLEAN], "items": False},
    "A tree": TREE | {"$ref": "#/$defs/node"},
    "Some options": record(fast=BOOLEAN, safe=BOOLEAN, level=whole(1, 3)) | {"required": []},
    "Scores by name": {"type": "object", "additionalProperties": whole(0, 9), "maxProperties": 2},
    "A multiple of five": whole(0, 500) | {"multipleOf": 5},
    "Two pets": some(record(pet={"enum": ["cat", "dog"]}), 2, 2),
    "A word": {"allOf": [{"type": "string", "minLength": 3}, text(9)]},
    "A shape": {"oneOf": [record(kind={"const": k}, size=whole(1, 9)) for k in ("disc", "box")]},
    "Anything": {"type": "object"},
}
