"""Generates the JSON schemas of pydantic classes and of typed functions. Importing this module imports pydantic."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from litert_executor.structured.strings import with_classes

_WORD = r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}"
_RUST_CLASSES = {r"\w": f"[{_WORD}]", r"\W": f"[^{_WORD}]"}


class ParsableSchema(GenerateJsonSchema):
    """Narrows pydantic's schemas, so that pydantic can parse whatever fits one."""

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """Allows only a number. pydantic's own schema allows any string too, though it cannot parse every string."""
        generated = super().decimal_schema(schema)
        return generated.get("anyOf", [generated])[0]

    def str_schema(self, schema: Any) -> dict[str, Any]:
        """Spells out \\w as pydantic means it: Rust's class, which unlike Python's has Indic vowel signs."""
        generated = super().str_schema(schema)
        if "pattern" in generated:
            generated["pattern"] = with_classes(generated["pattern"], _RUST_CLASSES)
        return generated

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        return _zoned(super().datetime_schema(schema), schema.get("tz_constraint"))

    def time_schema(self, schema: Any) -> dict[str, Any]:
        return _zoned(super().time_schema(schema), schema.get("tz_constraint"))

    def tagged_union_schema(self, schema: Any) -> dict[str, Any]:
        """Requires the tag. With a default it is optional in its own class, but a union cannot be parsed without it."""
        generated = super().tagged_union_schema(schema)
        if "discriminator" in generated:
            generated["required"] = [generated["discriminator"]["propertyName"]]
        return generated

    def model_schema(self, schema: Any) -> dict[str, Any]:
        generated = super().model_schema(schema)
        return generated if schema.get("root_model") else _closed(generated)

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().typed_dict_schema(schema))


class UntitledSchema(ParsableSchema):
    """Leaves out the titles, for a tool. The model reads a tool's schema, and titles would only repeat the names."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def get_title_from_name(self, name: str) -> str:
        return ""

    def kw_arguments_schema(self, arguments: Any, var_kwargs_schema: Any) -> dict[str, Any]:
        generated = super().kw_arguments_schema(arguments, var_kwargs_schema)
        for parameter in generated["properties"].values():
            if parameter.get("title") == "":
                del parameter["title"]
        return generated


def _zoned(generated: dict[str, Any], zone: object) -> dict[str, Any]:
    """Makes the time zone optional or forbids it, as the type has it. JSON Schema's own formats require one."""
    if zone in (None, "naive"):
        generated = generated | {"format": f"iso-{generated['format']}"}
    if zone == "naive":
        generated["pattern"] = r"^([\d-]+[T ])?[\d:.]+$"
    return generated


def _closed(generated: dict[str, Any]) -> dict[str, Any]:
    """Allows only a class's fields, unless the class allows others. pydantic would drop any others unread."""
    is_unsaid = "properties" in generated and "additionalProperties" not in generated
    return generated | {"additionalProperties": False} if is_unsaid else generated
