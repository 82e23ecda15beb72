"""How pydantic is to write JSON schemas for us. Importing this imports pydantic."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from litert_executor.structured.patterns import with_classes

_WORD = r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}"
_RUST_CLASSES = {r"\w": f"[{_WORD}]", r"\W": f"[^{_WORD}]"}


class ParsableSchema(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """Only a number. pydantic also offers a string, though it could not parse just any."""
        written = super().decimal_schema(schema)
        return written.get("anyOf", [written])[0]

    def str_schema(self, schema: Any) -> dict[str, Any]:
        """pydantic's \\w is Rust's, which has the vowel signs of Indic scripts. In other schemas it is Python's."""
        written = super().str_schema(schema)
        if "pattern" in written:
            written["pattern"] = with_classes(written["pattern"], _RUST_CLASSES)
        return written

    def datetime_schema(self, schema: Any) -> dict[str, Any]:
        return _zoned(super().datetime_schema(schema), schema.get("tz_constraint"))

    def time_schema(self, schema: Any) -> dict[str, Any]:
        return _zoned(super().time_schema(schema), schema.get("tz_constraint"))

    def tagged_union_schema(self, schema: Any) -> dict[str, Any]:
        """A tag with a default is optional in its own class, but the union cannot be parsed without it."""
        written = super().tagged_union_schema(schema)
        if "discriminator" in written:
            written["required"] = [written["discriminator"]["propertyName"]]
        return written

    def model_schema(self, schema: Any) -> dict[str, Any]:
        written = super().model_schema(schema)
        return written if schema.get("root_model") else _closed(written)

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().typed_dict_schema(schema))


class UntitledSchema(ParsableSchema):
    """For a tool, whose schema the model reads: titles would only repeat the names."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def get_title_from_name(self, name: str) -> str:
        return ""

    def kw_arguments_schema(self, arguments: Any, var_kwargs_schema: Any) -> dict[str, Any]:
        written = super().kw_arguments_schema(arguments, var_kwargs_schema)
        for parameter in written["properties"].values():
            if parameter.get("title") == "":
                del parameter["title"]
        return written


def _zoned(written: dict[str, Any], zone: object) -> dict[str, Any]:
    """The standard formats need a time zone. To force one on a local time would change it."""
    if zone not in (None, "naive"):
        return written
    return written | {"format": f"iso-{written['format']}"} | ({"pattern": r"^([\d-]+[T ])?[\d:.]+$"} if zone else {})


def _closed(written: dict[str, Any]) -> dict[str, Any]:
    """A class has only its fields, unless it says that it allows others. pydantic would drop any others unread."""
    return (
        written | {"additionalProperties": written.get("additionalProperties", False)}
        if "properties" in written
        else written
    )
