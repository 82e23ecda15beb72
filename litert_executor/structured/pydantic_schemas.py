"""How pydantic is to write JSON schemas for us. Importing this imports pydantic."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema


class ParsableSchema(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        """Only a number. pydantic also offers a string, though it could not parse just any."""
        written = super().decimal_schema(schema)
        return written.get("anyOf", [written])[0]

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


def _closed(written: dict[str, Any]) -> dict[str, Any]:
    """A class has only its fields, unless it says that it allows others. pydantic would drop any others unread."""
    return (
        written | {"additionalProperties": written.get("additionalProperties", False)}
        if "properties" in written
        else written
    )
