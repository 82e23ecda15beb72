"""Tiny random vision checkpoints, with transformers' processors and models as the reference."""

import dataclasses
import functools
import importlib.util
import json
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image, ImageDraw

from tests import families

VOCABULARY = 384
_SIGLIP = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_GRID = [(row, column) for row in (1, 2, 3, 4) for column in (1, 2, 3, 4)]
# The first is what the template writes.
SPECIAL_TOKENS = {
    "smolvlm": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    + [f"<row_{row}_col_{column}>" for row, column in _GRID],
    "gemma3": ["<start_of_image>", "<end_of_image>", "<image_soft_token>"],
    "gemma4": ["<|image|>", "<|image>", "<image|>"],
    "lfm2_vl": ["<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
    + [f"<|img_row_{row}_col_{column}|>" for row, column in _GRID],
}
LFM2_PROCESSOR = {
    "tile_size": 32,
    "encoder_patch_size": 4,
    "min_image_tokens": 4,
    "max_image_tokens": 16,
    "max_tiles": 4,
}
FIRST = 320  # the id of the first of those


def picture(width, height, seed=0):
    """Coloured shapes on a gradient."""
    chance = np.random.default_rng(seed)
    image = Image.merge("RGB", [Image.linear_gradient("L").rotate(turn) for turn in (0, 90, 200)])
    for _ in range(6):
        left, top = chance.integers(0, 180, 2)
        ImageDraw.Draw(image).ellipse((left, top, left + 70, top + 50), fill=tuple(chance.integers(0, 256, 3)))
    return image.resize((width, height))


def asking(text, *images):
    return [
        {
            "role": "user",
            "content": [*({"type": "image", "image": one} for one in images), {"type": "text", "text": text}],
        }
    ]


def _config(name, changes):
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": 512}
    if name == "smolvlm":
        text = transformers.LlamaConfig(
            **sizes,
            hidden_size=48,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=4,
            initializer_range=0.2,
        )
        return transformers.Idefics3Config(
            text_config=text, vision_config=_SIGLIP | {"image_size": 16}, image_token_id=FIRST, pad_token_id=1
        )
    if name == "gemma3":
        return transformers.Gemma3Config(
            text_config=families.config_of("gemma3", **sizes),
            vision_config=_SIGLIP | {"image_size": 32, "vision_use_head": False},
            mm_tokens_per_image=16,
            tie_word_embeddings=False,
            boi_token_index=FIRST,
            eoi_token_index=FIRST + 1,
            image_token_index=FIRST + 2,
        )
    if name == "gemma4":
        own = {"vocab_size_per_layer_input": VOCABULARY, "use_bidirectional_attention": "vision"}
        vision = {"num_key_value_heads": 2, "head_dim": 16, "use_clipped_linears": True, "standardize": True}
        return transformers.Gemma4Config(
            text_config=families.config_of("gemma4", **sizes, **own | changes),
            vision_config=_SIGLIP | vision | {"position_embedding_size": 256},
            image_token_id=FIRST,
            tie_word_embeddings=False,
            boi_token_id=FIRST + 1,
            eoi_token_id=FIRST + 2,
        )
    return transformers.Lfm2VlConfig(
        text_config=families.config_of("lfm2", **sizes),
        vision_config=_SIGLIP | {"num_patches": 36, "vision_use_head": False, "model_type": "siglip2_vision_model"},
        projector_hidden_size=40,
        image_token_id=FIRST,
    )


def _image_processor(name):
    if name == "smolvlm":
        return transformers.Idefics3ImageProcessorPil(size={"longest_edge": 48}, max_image_size={"longest_edge": 16})
    if name == "gemma3":
        return transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32}, image_mean=[0.4, 0.5, 0.6])
    return transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)


@torch.no_grad()
def save_checkpoint(folder, name, **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(_config(name, changes))
    for key, weight in model.state_dict().items():
        if key.endswith(("put_min", "put_max")):
            weight.fill_(2.5 if key.endswith("max") else -2.5)
        elif weight.ndim < 2:
            weight.add_(0.2 * torch.randn_like(weight))
        elif not any(word in key for word in ("language_model", "text_model", "lm_head")):
            weight.normal_(0, 0.2)
    model.save_pretrained(folder)
    tokenizer = families.ascii_tokenizer(with_start=True)
    tokenizer.add_tokens(
        [tokenizers.AddedToken(text, special=True) for text in SPECIAL_TOKENS[name]], special_tokens=True
    )
    tokenizer.chat_template = _TEMPLATE.replace("MARKER", SPECIAL_TOKENS[name][0])
    tokenizer.save_pretrained(folder)
    if name == "lfm2_vl":
        (folder / "preprocessor_config.json").write_text(json.dumps(LFM2_PROCESSOR))
    else:
        _image_processor(name).save_pretrained(folder)
    return folder


@functools.cache
def lfm2_layout():
    """transformers' arithmetic of LFM2-VL's tiles. Its class needs torchvision, but only to resize the pixels."""
    path = Path(transformers.__file__).parent / "models" / "lfm2_vl" / "image_processing_lfm2_vl.py"
    backends = types.SimpleNamespace(TorchvisionBackend=object)
    stand_ins = {"transformers.image_processing_backends": backends} | {
        f"torchvision{part}": mock.MagicMock() for part in ("", ".transforms", ".transforms.v2")
    }
    spec = importlib.util.spec_from_file_location("transformers.models.lfm2_vl.layout", path)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, stand_ins), mock.patch("transformers.utils.auto_docstring", lambda one: one):
        spec.loader.exec_module(module)
    return object.__new__(module.Lfm2VlImageProcessor)._get_split_layout


def _lfm2_inputs(image):
    """The text of an image, and its tiles."""
    splits, rows, columns, height, width = lfm2_layout()(image.height, image.width, 2, 2, 4, 4, 16, 4, 32, 2.0)
    grid = image.resize((32 * columns, 32 * rows), Image.BILINEAR)
    corners = [(32 * x, 32 * y) for y in range(rows) for x in range(columns)] if splits else []
    tiles = [*(grid.crop((x, y, x + 32, y + 32)) for x, y in corners), image.resize((width, height), Image.BILINEAR)]
    names = {"image_token": "<image>", "image_start_token": "<|image_start|>", "image_end_token": "<|image_end|>"}
    processor = types.SimpleNamespace(**names, image_thumbnail_token="<|img_thumbnail|>")
    from transformers.models.lfm2_vl.processing_lfm2_vl import Lfm2VlProcessor

    return Lfm2VlProcessor._build_image_tokens(processor, rows, columns, 16, width * height // 64, True, True), tiles


@dataclasses.dataclass
class VisionModel:
    name: str
    checkpoint: Path
    bundle: Path

    @functools.cached_property
    def model(self):
        return transformers.AutoModelForImageTextToText.from_pretrained(self.checkpoint, dtype=torch.float32).eval()

    @functools.cached_property
    def tokenizer(self):
        return transformers.AutoTokenizer.from_pretrained(self.checkpoint)

    def inputs(self, messages):
        """What transformers' processor makes of messages with Pillow images."""
        parts = [part for one in messages if isinstance(one["content"], list) for part in one["content"]]
        images = [part["image"] for part in parts if part["type"] == "image"]
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        if self.name == "lfm2_vl":
            return self._lfm2_inputs(text, images)
        return self._processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")

    @torch.no_grad()
    def greedy(self, messages, count):
        """The prompt's tokens and the answer's."""
        inputs = dict(self.inputs(messages))
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": [], "pad_token_id": 1}
        tokens = self.model.generate(**inputs, **settings)[0].tolist()
        return tokens[:-count], tokens[-count:]

    @functools.cached_property
    def _processor(self):
        marker, *others = SPECIAL_TOKENS[self.name]
        images = _image_processor(self.name)
        if self.name == "smolvlm":
            return transformers.Idefics3Processor(images, self.tokenizer, image_seq_len=4)
        if self.name == "gemma3":
            named = {"boi_token": marker, "eoi_token": others[0], "image_token": others[1]}
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.checkpoint, extra_special_tokens=named)
            return transformers.Gemma3Processor(images, tokenizer, image_seq_length=16)

        def process(text, images, **options):
            """Gemma4Processor also wants audio and video, which need more packages."""
            inputs = _image_processor(self.name)(images[0], return_tensors="pt")
            first, *rest = text[0].split(marker)
            counts = inputs.pop("num_soft_tokens_per_image")
            expanded = (
                others[0] + marker * int(count) + others[1] + after for count, after in zip(counts, rest, strict=True)
            )
            tokens = self.tokenizer(first + "".join(expanded), **options).input_ids
            return {**inputs, "input_ids": tokens, "mm_token_type_ids": (tokens == FIRST).long()}

        return process

    def _lfm2_inputs(self, text, images):
        first, *rest = text.split("<image>")
        texts, tiles = zip(*map(_lfm2_inputs, images), strict=True)
        tiles = [torch.tensor(np.array(tile)) / 127.5 - 1 for own in tiles for tile in own]
        patches = [tile.unfold(0, 4, 4).unfold(1, 4, 4).permute(0, 1, 3, 4, 2).flatten(2) for tile in tiles]
        flat = [one.flatten(0, 1) for one in patches]
        whole = first + "".join(own + after for own, after in zip(texts, rest, strict=True))
        return {
            "input_ids": self.tokenizer(whole, add_special_tokens=False, return_tensors="pt").input_ids,
            "pixel_values": torch.nn.utils.rnn.pad_sequence(flat, batch_first=True),
            "spatial_shapes": torch.tensor([one.shape[:2] for one in patches]),
            "pixel_attention_mask": torch.nn.utils.rnn.pad_sequence([torch.ones(len(one)) for one in flat], True).int(),
        }
