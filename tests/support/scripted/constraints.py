"""Output that satisfies a request's schema, pattern, choices or forced tool."""

import json
import re

FIELDS = ("response_format", "structured_outputs", "json_schema", "regex", "ebnf")


def forced_tool(body):
    """The function that the request obliges the model to call, if any."""
    choice, functions = body.get("tool_choice"), [tool["function"] for tool in body.get("tools") or ()]
    if isinstance(choice, dict):
        return next((f for f in functions if f["name"] == choice["function"]["name"]), None)
    return functions[0] if choice == "required" and functions else None


def constraint(body):
    """The request's constraint as (kind, value), or None."""
    shape = body.get("response_format") or {}
    found = {
        "json": (shape.get("json_schema") or {}).get("schema") or body.get("json_schema"),
        "json_object": shape.get("type") in ("json_object", "json_schema"),
        "structural_tag": shape.get("type") == "structural_tag" and shape,
        "regex": body.get("regex"),
        "grammar": body.get("ebnf"),
        "tool": forced_tool(body),
        **{kind: value for kind, value in (body.get("structured_outputs") or {}).items() if value},
    }
    return next(((kind, value) for kind, value in found.items() if value), None)


def unconstrained(body):
    dropped = (*FIELDS, "tool_choice") if forced_tool(body) else FIELDS
    return {key: value for key, value in body.items() if key not in dropped} if constraint(body) else body


def instance(schema, number):
    if "const" in schema or "enum" in schema:
        return schema.get("enum", [schema.get("const")])[0]
    if schema.get("type") == "array":
        return [instance(schema.get("items", {}), number)]
    if schema.get("type") == "object" or "properties" in schema:
        return {name: instance(part, number) for name, part in schema.get("properties", {}).items()}
    return {"string": "Paris", "boolean": True, "null": None}.get(str(schema.get("type")), number)


def _schema_within(tag):
    if isinstance(tag, dict) and (schema := tag.get("json_schema") or tag.get("schema")):
        return schema
    parts = tag.values() if isinstance(tag, dict) else tag if isinstance(tag, list) else ()
    return next(filter(None, map(_schema_within, parts)), None)


def tool_call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def satisfy(kind, value, number, answer):
    """Text that fits, built around `number`. Patterns and grammars get a few guesses, not a solver."""
    if kind in ("json", "structural_tag"):
        value = json.loads(value) if isinstance(value, str) else value
        return json.dumps(instance(value if kind == "json" else _schema_within(value) or {}, number))
    if kind == "tool":
        return tool_call(value["name"], instance(value.get("parameters") or {"type": "object"}, number))
    if kind == "choice":
        return str(number) if str(number) in value else value[0]
    if kind == "regex":
        guesses = (str(number), answer, *re.findall(r"[\w ]+", value))
        return next((guess for guess in guesses if re.fullmatch(value, guess)), value)
    if kind == "grammar":
        return next(iter(re.findall(r'"([^"]+)"', value)), str(number))
    return json.dumps({"answer": number})
