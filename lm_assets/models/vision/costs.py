"""What a tower and its features cost, by arithmetic on a model's config. Nothing here imports torch."""

from dataclasses import dataclass
from typing import Any

from lm_assets.models.families.configs import text_config


@dataclass(frozen=True)
class TowerShape:
    layers: int
    width: int
    inner: int
    patches_per_token: int
    """How many of the tower's tokens the projector merges into one of the language model's."""
    text_width: int
    feature_layers: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> "TowerShape":
        """A config may leave out what is its class's default, so usual sizes stand in."""
        tower = config["vision_config"]
        width, both = tower.get("hidden_size", 1024), tower | config
        side = next(
            (both[k] for k in ("scale_factor", "spatial_merge_size", "pooling_kernel_size") if k in both), 1
        )
        merged = side**2
        if tokens := config.get("mm_tokens_per_image"):
            merged = (tower.get("image_size", 896) // tower.get("patch_size", 14)) ** 2 // tokens
        layers = tower.get("depth") or tower.get("num_hidden_layers") or width // 64
        inner, text_width = (
            tower.get("intermediate_size", 4 * width),
            text_config(config).get("hidden_size", 4096),
        )
        return cls(
            layers, width, inner, merged, text_width, 1 + len(tower.get("deepstack_visual_indexes") or ())
        )

    @property
    def in_tower(self) -> int:
        return self.layers * self.width * (4 * self.width + 2 * self.inner)

    @property
    def in_projector(self) -> int:
        return self.feature_layers * self.patches_per_token * self.width * self.text_width

    def feature_bytes(self, tokens: int, precision: str) -> int:
        return tokens * self.feature_layers * self.text_width * _size(precision)

    def operations(self, tokens: float, largest: int) -> float:
        """To encode images with this many placeholders in all, of which one image has up to `largest`."""
        attention = 2 * self.layers * self.width * min(largest * self.patches_per_token, 4096)
        return 2 * tokens * (self.patches_per_token * (self.in_tower + attention) + self.in_projector)

    def memory(self, largest: int, precision: str, trained: str, has_adapter: bool) -> float:
        """The bytes of the weights, of their training for `images.train`, and of one image's activations."""
        size = _size(precision)
        in_full = self.in_projector * (trained != "none") + self.in_tower * (
            trained == "tower" and not has_adapter
        )
        weights = (size if has_adapter else 4) * (self.in_tower + self.in_projector) + 16 * in_full
        in_layer = largest * self.patches_per_token * (12 * self.width + 3 * self.inner) * size
        return weights + in_layer * (self.layers if trained == "tower" else 1)


def _size(precision: str) -> int:
    return 4 if precision == "fp32" else 2
