"""Why a JSON schema is refused, by its keyword."""

import re
from typing import Any

_MOST_OPTIONAL, _MOST_PATTERNS = 2000, 12  # beyond these, llguidance 1.9 takes seconds to minutes to give up
_CAUSES = {  # a pattern of llguidance's message, and ours
    r"Unimplemented keys: \[(.*?)\]": "it has {keywords}, which cannot be enforced",
    r"Resource '(.*?)' is not present": "a `$ref` or `$schema` names {found}, and other documents are not fetched",
    r"oneOf constraints are not": "a value could fit several branches of a `oneOf`, where `anyOf` would do",
    r"(patternProperty regexes .* disjoint)": "in `patternProperties`, {found}",
    r"Unsatisfiable schema: (.*)": "no value fits it: {found}",
    r"((?:regex parse error|Unicode property).*)": "a `pattern` is not in Rust's syntax: {found}",
    r"(Pointer .*|circular .*)": "a `$ref` cannot be followed: {found}",
}


def explained(reason: str) -> str:
    """llguidance's reason for refusing a schema, in terms of the schema."""
    for pattern, cause in _CAUSES.items():
        if found := re.search(pattern, reason):
            detail = found[found.lastindex or 0]
            return cause.format(found=detail, keywords=detail.replace('"', "`"))
    return re.sub(r"'([$\w]+)'", r"`\1`", reason)


def too_large(part: dict[str, Any]) -> str | None:
    """Why one part of a schema would be refused only after a long time, if it would."""
    properties, required, branches = (part.get(key) for key in ("properties", "required", "allOf"))
    optional = len(properties) if isinstance(properties, dict) else 0
    if optional - (len(required) if isinstance(required, list) else 0) > _MOST_OPTIONAL:
        return f"an object has over {_MOST_OPTIONAL:,} optional `properties`"
    if (
        isinstance(branches, list)
        and sum(isinstance(one, dict) and "pattern" in one for one in branches) > _MOST_PATTERNS
    ):
        return f"an `allOf` has over {_MOST_PATTERNS} patterns"
    return None
