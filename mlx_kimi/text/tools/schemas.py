"""Reading the JSON schema of a tool's arguments, for the syntaxes that write each argument as an element.

There a string is written without quotes, and any other value as JSON. So a value's schema is split by type.
"""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
JSON_TYPES = ("string", "number", "boolean", "null", "object", "array")
_TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null", list: "array"}
# These keywords describe a value, or hold other schemas. They rule nothing out.
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "discriminator"),
    *("$schema", "$id", "$comment", "$defs", "definitions", "contentEncoding", "contentMediaType"),
}
_MAX_ALTERNATIVES = 256  # also ends a loop of references


class SchemaError(ValueError):
    """A schema that is malformed, or has a rule that cannot be enforced."""


def json_type(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "object")


def type_of(alternative: Schema) -> str:
    """The JSON type of one of `alternatives`. JSON itself has no integers."""
    return "number" if alternative["type"] == "integer" else alternative["type"]


def alternatives(schema: object, root: object, depth: int = 0) -> list[Schema]:
    """Schemas that together allow what `schema` does. Each has one "type", and no reference or union at its top."""
    pending = [_rules(schema)] if schema is not False else []
    found: list[Schema] = []
    for _ in range(_MAX_ALTERNATIVES >> 3 * depth):  # unions may be nested only a little
        if not pending:
            return found
        rules = pending.pop(0)
        if "$ref" in rules:
            pending.append(_merged(_resolve(rules.pop("$ref"), root), rules))
        elif "allOf" in rules:
            for part in _listed(rules.pop("allOf")):
                rules = _merged(part, rules)
            pending.append(rules)
        elif "anyOf" in rules:
            options = _listed(rules.pop("anyOf"))
            pending += [_merged(option, rules) for option in options]
        elif "oneOf" in rules:
            found += _one_of(rules, root, depth)
        else:
            found += _by_type(rules)
    raise SchemaError(f"it refers to itself, or has more than {_MAX_ALTERNATIVES} alternatives")


def argument_types(parameters: object, key: str) -> set[str]:
    """The JSON types that a tool's schema allows for one argument. All of them, if it does not say."""
    try:
        (rules,) = (each for each in alternatives(parameters, parameters) if each["type"] == "object")
        schema = rules.get("properties", {}).get(key, rules.get("additionalProperties") or True)
        return set(map(type_of, alternatives(schema, parameters)))
    except (ValueError, AttributeError):
        return set(JSON_TYPES)


def detached(schema: Schema, root: object) -> Schema:
    """A part of the schema `root`, as a schema of its own whose references still lead to the same places."""

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return [moved(item) for item in value]
        if not isinstance(value, Mapping):
            return value
        result = {key: moved(item) for key, item in value.items() if key != "$id"}
        if isinstance(value.get("$ref"), str):
            result["$ref"] = value["$ref"].replace("#", "#/$defs/root", 1)
        return result

    return {**moved(schema), "$defs": {"root": moved(root)}} if '"$ref"' in json.dumps(schema) else schema


def _rules(schema: object) -> Schema:
    """A copy of a schema with only the keywords that restrict a value, and with "const" as an "enum"."""
    if schema is True:
        return {}
    if not isinstance(schema, Mapping):
        raise SchemaError(f"{schema!r:.40} is not a schema")
    rules = {key: value for key, value in schema.items() if key not in _ANNOTATIONS and not key.startswith("x-")}
    if "const" in rules:
        rules["enum"] = [rules.pop("const")]
    return rules


def _merged(schema: object, others: Schema) -> Schema:
    rules = _rules(schema)
    if clashes := [key for key in rules if key in others and rules[key] != others[key]]:
        raise SchemaError(f"it combines two different rules for {clashes[0]}")
    return rules | others


def _listed(value: object) -> list[Any]:
    if not isinstance(value, list):
        raise SchemaError(f"{value!r:.40} should be a list")
    return value


def _resolve(reference: object, root: Any) -> object:
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        raise SchemaError(f"the reference {reference!r:.80} leads outside the schema")
    try:
        for name in reference.split("/")[1:]:
            key = unquote(name).replace("~1", "/").replace("~0", "~")
            root = root[int(key) if isinstance(root, list) else key]
    except (LookupError, TypeError, ValueError) as error:
        raise SchemaError(f"the reference {reference!r:.80} leads nowhere") from error
    return root


def _one_of(rules: Schema, root: object, depth: int) -> list[Schema]:
    """Splits a "oneOf" by its options' types. Options of one type stay a "oneOf", since they may overlap."""
    options = _listed(rules.pop("oneOf"))
    found = [each for option in options for each in alternatives(_merged(option, rules), root, depth + 1)]
    by_type = {name: [each for each in found if type_of(each) == name] for name in map(type_of, found)}
    return [same[0] if len(same) == 1 else {"type": name, "oneOf": same} for name, same in by_type.items()]


def _by_type(rules: Schema) -> list[Schema]:
    declared = rules.get("type", list(JSON_TYPES))
    typed = [rules | {"type": name} for name in (declared if isinstance(declared, list) else [declared])]
    if unknown := [each["type"] for each in typed if type_of(each) not in JSON_TYPES]:
        raise SchemaError(f"{unknown[0]!r:.40} is not a type")
    if "enum" in rules:
        for each in typed:
            each["enum"] = [value for value in _listed(rules["enum"]) if json_type(value) == type_of(each)]
        typed = [each for each in typed if each["enum"]]
    return typed
