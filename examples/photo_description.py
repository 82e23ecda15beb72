"""Describes a photo, and fills a pydantic class from it. The second question does not encode the photo again.

python examples/photo_description.py HuggingFaceTB/SmolVLM-256M-Instruct PHOTO
"""

import sys
from typing import Literal

import pydantic

import litert_executor as lx


class Scene(pydantic.BaseModel):
    subject: str = pydantic.Field(max_length=40)
    main_colour: Literal["red", "green", "blue", "yellow", "white", "black", "other"]
    has_text: bool


model, photo = sys.argv[1:]
with lx.load(model) as llm, llm.conversation() as chat:
    parts = [{"type": "image", "image": photo}, {"type": "text", "text": "Describe this photo."}]
    print(chat.send({"role": "user", "content": parts}, max_tokens=60).text)
    print(repr(chat.send("Give its subject, its main colour and whether it has text.", json_schema=Scene).parsed))
