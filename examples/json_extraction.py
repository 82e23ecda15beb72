"""Extracts a record that fits a JSON schema.

python examples/json_extraction.py MODEL
"""

import json
import sys

import litert_executor as lx

NOTE = "The ferry to Bergen leaves from pier 4, and takes cars."
SCHEMA = {
    "type": "object",
    "properties": {
        "destination": {"type": "string", "maxLength": 30},
        "pier": {"type": "integer", "minimum": 1, "maximum": 99},
        "takes_cars": {"type": "boolean"},
    },
    "required": ["destination", "pier", "takes_cars"],
    "additionalProperties": False,
}

with lx.load(sys.argv[1]) as llm:
    result = llm.generate(f"{NOTE}\n\nGive the destination, the pier and whether it takes cars.", json_schema=SCHEMA)
if result.finish_reason != "stop":
    sys.exit("The context was full before the record's end.")
print(json.dumps(json.loads(result.text), indent=2))
