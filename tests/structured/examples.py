"""Random schemas, values that are likely to fit them, and the ways in which models spell a value."""

import json

import jsonschema

KEYS = ["a", "b", "ab", "name", "é", "two words", 'q"', "😀"]
TEXTS = ["", "a", "ab", "abc", "München", "a <b>hi</b> z", "日本", "😀!", '"\\/\n\t', "\x7f\x00", "</tool_call>", "12"]
NUMBERS = [0, 1, -1, 2, 3, 7, 10, 12, 100, -40, 0.5, -0.25, 1.5, 1e-05, 2.5e-07, 1e22, 0.1 + 0.2, 1234567890123456789]
PATTERNS = {"^a": ["a", "ab"], "^[a-c]{1,2}$": ["a", "ab", "cc"], "ü": ["München"], "^[0-9]+$": ["12"], "😀": ["😀!"]}
PATTERNS |= {r"^[\w.-]+$": ["München", "日本", "a b"], r"^\W": ["😀!", "日本"]}


def any_value(chance, depth=2):
    kind = chance.randrange(5 if depth else 3)
    if kind < 3:
        return chance.choice([TEXTS, NUMBERS, [True, False, None]][kind])
    items = [any_value(chance, depth - 1) for _ in range(chance.randrange(3))]
    return items if kind == 3 else dict(zip(chance.sample(KEYS, len(items)), items, strict=True))


def random_schema(chance):
    """Its references go by pointer, by anchor and by id, and may be recursive."""
    definitions = {}

    def some(**keywords):
        return {key: make() for key, make in keywords.items() if chance.random() < 0.4}

    def count(most):
        return lambda: chance.randrange(most)

    def schema(depth, may_refer=True):
        def inner():
            return schema(depth - 1, may_refer)

        def bound():
            return chance.choice(NUMBERS)

        match chance.randrange(11 if depth else 5):
            case 0:
                rules = some(minLength=count(3), maxLength=count(9), pattern=lambda: chance.choice(list(PATTERNS)))
                return {"type": "string", **rules}
            case 1:
                rules = some(minimum=bound, exclusiveMaximum=bound) or some(exclusiveMinimum=bound, maximum=bound)
                return {"type": chance.choice(["integer", "number"]), **rules}
            case 2:  # jsonschema divides floats, so these steps are powers of two, and the range is small
                return {"type": "number", "multipleOf": chance.choice([0.25, 0.5, 2]), "minimum": -50, "maximum": 1000}
            case 3:
                return {"enum": [any_value(chance, 1) for _ in range(chance.randint(1, 4))]}
            case 4:
                return chance.choice(
                    [{"type": "boolean"}, {"type": ["null", "string"]}, {}, {"const": any_value(chance)}]
                )
            case 5 | 6:
                properties = {key: inner() for key in chance.sample(KEYS, chance.randrange(4))}
                rules = some(additionalProperties=inner, maxProperties=count(4)) | some(additionalProperties=bool)
                if chance.random() < 0.2:
                    rules |= some(patternProperties=lambda: {"^a": inner()}, propertyNames=lambda: {"maxLength": 2})
                required = [key for key in properties if chance.random() < 0.5]
                return {"type": "object", "properties": properties, "required": required, **rules}
            case 7:
                rules = some(prefixItems=lambda: [inner()], maxItems=count(5))
                rules |= {"uniqueItems": True} if chance.random() < 0.5 else some(minItems=count(3))
                return {"type": "array", "items": inner(), **rules}
            case 8:
                return {"anyOf": [inner() for _ in range(chance.randint(1, 3))]}
            case 9:
                return {"allOf": [inner(), chance.choice([{"minLength": 1}, {"minimum": 1}, {"required": ["a"]}])]}
        if not may_refer:
            return inner()
        if chance.random() < 0.3:
            return {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}
        name = f"d{chance.getrandbits(32)}"
        naming, reference = chance.choice(
            [({}, f"#/$defs/{name}"), ({"$anchor": name}, f"#{name}"), ({"$id": name}, name)]
        )
        definitions[name] = schema(depth - 1, may_refer=False) | naming
        return {"$ref": reference}

    return schema(3) | {"$defs": definitions}


def likely_value(chance, root, schema=None, depth=4):
    """It fits the schema more often than not."""
    schema = root if schema is None else schema

    def inner(part):
        return likely_value(chance, root, part, depth - 1) if isinstance(part, dict) else any_value(chance, 1)

    if not depth or chance.random() < 0.03:
        return any_value(chance, 1)
    if "$ref" in schema:
        return inner(root["$defs"].get(schema["$ref"].lstrip("#").rpartition("/")[2], root))
    if "const" in schema or "enum" in schema:
        return chance.choice(schema.get("enum") or [schema["const"]])
    if "anyOf" in schema or "allOf" in schema:
        return inner(chance.choice(schema.get("anyOf") or schema["allOf"][:1]))
    match schema.get("type"):
        case "string":
            return chance.choice(PATTERNS.get(schema.get("pattern"), TEXTS))
        case "integer" | "number":
            return chance.choice(NUMBERS)
        case "array":
            parts = [*schema.get("prefixItems", ()), *[schema["items"]] * 3]
            return [inner(part) for part in parts[: chance.randrange(4)]]
        case "object":
            keys = [key for key in schema["properties"] if key in schema["required"] or chance.random() < 0.6]
            keys += chance.sample(KEYS, chance.random() < 0.3)
            return {key: inner(schema["properties"].get(key, schema.get("additionalProperties"))) for key in keys}
    return any_value(chance)


def is_valid(schema, value):
    return jsonschema.Draft202012Validator(schema).is_valid(value)


def spelled(chance, value):
    """JSON with its keys in any order, any escapes, and one of the usual ways to space it."""
    comma, colon, indent = chance.choice([(", ", ": ", ""), (",", ":", ""), (",", ": ", "  "), (" , ", " : ", "\t")])

    def character(one):
        units = one.encode("utf-16-be").hex()
        escaped = "".join(f"\\u{units[at : at + 4]}" for at in range(0, len(units), 4))
        plain = json.dumps(one, ensure_ascii=False)[1:-1]
        return chance.choice([plain] * 4 + [escaped, escaped.upper().replace("U", "u"), plain.replace("/", "\\/")])

    def text(one, depth):
        if isinstance(one, str):
            return f'"{"".join(map(character, one))}"'
        if isinstance(one, list | dict) and one:
            if isinstance(one, list):
                brackets, members = "[]", [text(item, depth + 1) for item in one]
            else:
                keys = chance.sample(list(one), len(one))
                brackets, members = "{}", [text(key, 0) + colon + text(one[key], depth + 1) for key in keys]
            inner, outer = (f"\n{indent * level}" if indent else "" for level in (depth + 1, depth))
            return brackets[0] + inner + (comma + inner).join(members) + outer + brackets[1]
        if type(one) is int and abs(one) < 1e15 and depth:
            return chance.choice([str(one), str(one), f"{one}.0", f"{one}e0"])
        if type(one) is float:
            return chance.choice([repr(one), repr(one).upper(), repr(one).replace("e-0", "e-").replace("e+", "e")])
        return json.dumps(one)

    return text(value, 0)
