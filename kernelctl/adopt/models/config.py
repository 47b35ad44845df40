"""This module reads the fields of a Hugging Face config, whatever a model calls them and wherever it nests them."""

import json
import re
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from kernelctl.adopt.models import traits
from kernelctl.adopt.models.fields import ALL_NAMES, NAMES
from kernelctl.spec.document import DocValue

MAX_LAYERS = 1024
DEFAULTS_FILE = Path(__file__).with_name("defaults.json")
_LANGUAGE_MODEL_KEYS = ("text_config", "language_config", "llm_config", "thinker_config", "decoder")
_SHAPE_WORDS = re.compile(r"(^|_)(dims?|size|rank|heads?|experts?|layers?|window|moe|ffn|groups?|configs?)(_|$)")


@cache
def transformers_defaults() -> dict[str, Any]:
    """Return each model type's default fields in transformers, or the type of the language model that it wraps."""
    defaults: dict[str, Any] = json.loads(DEFAULTS_FILE.read_text())
    return defaults


@dataclass(frozen=True)
class HuggingFaceConfig:
    """A `HuggingFaceConfig` reads one mapping of a `config.json`.

    As in transformers, a field that is left out takes the model type's default, and a null turns it off.
    """

    item: DocValue
    model_type: str = ""
    defaults: dict[str, Any] = field(default_factory=dict)
    layer: int = 0
    overrides: tuple[DocValue, ...] = ()  # mappings of the fields in which this layer differs

    def __contains__(self, key: str) -> bool:
        return self[key].value is not None

    def __getitem__(self, key: str) -> DocValue:
        for source in (*self.overrides, self.item, self.item.holding(self.defaults)):
            if found := [item for name in NAMES.get(key, [key]) if (item := _lookup(source, name))]:
                return next((item for item in found if item.value is not None), found[0])
        return self.item.child(key, None)

    def size(self, key: str, default: int | None = None) -> int:
        """Return a positive whole number, or `default` if the key is absent. Zero is allowed if it is the default."""
        if key not in self and default is not None:
            return default
        return self.of_layer(key).integer(0 if default == 0 else 1)

    def flag(self, key: str, default: bool = False) -> bool:
        return self[key].flag() if key in self else default

    def of_layer(self, key: str) -> DocValue:
        """Return a field's value for this layer. A list has one for each layer, and repeats if it is too short."""
        items = self[key].elements()
        return items[self.layer % len(items)] if items else self[key]

    def lists_layer(self, key: str) -> bool:
        """Return whether a list of layer numbers holds this layer."""
        return self.layer in [item.integer() for item in self[key].elements()]

    def for_layer(self, layer: int) -> "HuggingFaceConfig":
        """Return the config as one layer sees it."""
        table = self["per_layer_config"]
        own = [table.child(key, value) for key, value in table.pairs().items() if table.holding(key).integer() == layer]
        return replace(self, layer=layer, overrides=tuple(own))

    def with_sliding_fields(self) -> "HuggingFaceConfig":
        """Return the config as a sliding-window layer sees it, where a field such as `swa_head_dim` comes first."""
        values = self.defaults | self.item.pairs()
        own = {key.removeprefix("swa_"): value for key, value in values.items() if key.startswith("swa_") and value}
        return replace(self, overrides=(self.item.holding(own), self["attention_other_setting"]))

    def unknown_shape_fields(self) -> list[str]:
        """Return the fields that are set and are not read, though their names suggest that they affect a shape."""
        stated = [
            key for key, value in self.item.pairs().items() if value and key.removeprefix("swa_") not in ALL_NAMES
        ]
        read = ("per_layer_config", "quantization_config")
        return [
            key for key in stated if _SHAPE_WORDS.search(key) and not re.search("norm|loss", key) and key not in read
        ]


def _lookup(item: DocValue, name: str) -> DocValue | None:
    for key in name.split("."):
        if key not in item.pairs():
            return None
        item = item.child(key, item.value[key])
    return item


def nested_configs(document: DocValue) -> list[HuggingFaceConfig]:
    """Return the language model's config, followed by each config that holds it, from the inside out."""
    configs: list[HuggingFaceConfig] = []
    item: DocValue | None = document
    model_type = ""
    while item:
        config = HuggingFaceConfig(item)
        if config["model_type"].value:
            model_type = config["model_type"].text().lower()
        if model_type in traits.REFUSED:
            raise config["model_type"].error(f"{model_type} cannot be read: {traits.REFUSED[model_type]}")
        defaults = transformers_defaults().get(model_type, {})
        if config.flag("is_encoder_decoder") and not defaults:
            raise config["is_encoder_decoder"].error("this encoder-decoder model cannot be read as a decoder")
        item = next((config[key] for key in _LANGUAGE_MODEL_KEYS if isinstance(config[key].value, dict)), None)
        if isinstance(defaults, str):
            if not item and "hidden_size" not in config:
                raise config["text_config"].expected("the language model's config")
            model_type, defaults = defaults, transformers_defaults()[defaults]
        if configs and configs[0]["model_type"].value in tuple(traits.DRAFTS_WITHOUT_KV):
            defaults = defaults | {"num_kv_shared_layers": MAX_LAYERS}
        configs.insert(0, config if item else HuggingFaceConfig(config.item, model_type, defaults))
        if not defaults:
            model_type = ""
    return configs
