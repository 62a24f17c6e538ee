"""Hugging Face models that classify images."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fl_experiments.data.augment import Crop
from fl_experiments.data.dataset import Spec
from fl_experiments.errors import InputError, first_line
from fl_experiments.models.backbone import Backbone, describe_head
from fl_experiments.models.export import Differs
from fl_experiments.models.heads import Head
from fl_experiments.models.image_processing import Preprocessing, cropping_processor, load_processor, warps
from fl_experiments.models.loading import quiet_transformers, random_net
from fl_experiments.models.parts import require_images

ATTENTION_LAYERS = {"query", "value", "q_proj", "v_proj", "qkv"}
HEAD = "classifier"


class ImageClassifier(Backbone):
    """Takes batch × channels × height × width pixels from 0 to 1, and gives batch × outputs logits.

    Args:
        spec: Describes the data.
        name: A model on the Hugging Face hub, or a folder that holds one.
        lora: The keys under `model.lora`. With a rank, only the adapters and the head train.
        size: The side to which images are brought, in place of that in the model's own preprocessing.
        pretrained: If false, the model's architecture starts from random weights.
        save_base: Whether a run saves the tensors that are still the base model's, or only refers to them.
        resumed_frozen: The tensors that a resumed run froze at its start. They stay frozen.
        head: What becomes of the model's own head: a choice of `Head`.
        align_crop: Whether cropped images are framed exactly as an exported image processor can frame them.
    """

    auto_class = "AutoModelForImageClassification"

    def __init__(
        self,
        spec: Spec,
        name: str | None,
        lora: Mapping[str, Any] | None,
        size: int | None,
        pretrained: bool,
        save_base: bool,
        resumed_frozen: Collection[str] = (),
        *,
        head: str,
        align_crop: bool,
    ) -> None:
        self.shape = require_images(spec, "hf_image_classifier", smallest=2)
        if self.shape[0] not in (1, 3):
            raise InputError(
                f"model=hf_image_classifier takes 1 or 3 channels, but this data has {self.shape[0]}. Use model=cnn."
            )
        super().__init__(name, lora, save_base)
        if pretrained:
            self.load(resumed_frozen, Head.of(spec, head))
        elif self.lora or not save_base:
            raise InputError("model.pretrained=false leaves no base for model.lora or model.save_base. Remove one.")
        else:
            try:
                self.net = random_net(self.auto_class, self.name, **Head.of(spec, head).settings())
            except (OSError, ValueError, ImportError) as error:
                raise self.load_failure(error) from error
        self.pretrained = pretrained
        self.align_crop = align_crop
        self.crop = Crop()
        describe_head(self, spec)
        with quiet_transformers():
            self.base_processor = load_processor(self.name, size)
            self.processor = self.base_processor
            self.preprocessing = Preprocessing(self.processor, *self.shape[1:])
        if size is not None:
            self._require_size(size)

    @quiet_transformers()
    def follow(self, uncropped: Spec, crop: Crop) -> None:
        """Take into the exported processor what a run does to an image before the model gets it.

        That is the centre crop of `augment.crop`, and the one with which `data=images` brings a file to its size.
        """
        self.shape = require_images(uncropped, "hf_image_classifier", smallest=2)
        self.crop = crop
        _, height, width = self.shape
        squares_files = uncropped.encoding.get("source") == "images" and height == width
        self.processor = self.base_processor
        self.preprocessing = Preprocessing(self.base_processor, *crop.seen(uncropped).shape[1:])
        if not (crop.size or (squares_files and warps(self.base_processor))):
            return
        if cropping := cropping_processor(self.base_processor, height, width, crop.size or height):
            self.processor = cropping
            if crop.size and self.align_crop:
                self.preprocessing = Preprocessing(cropping, height, width).within(crop.size)

    @torch.no_grad()
    def _require_size(self, size: int) -> None:
        try:
            self.eval()(torch.zeros(1, *self.shape))
        except (ValueError, RuntimeError) as error:
            reason = first_line(error)
            raise InputError(f"{self.name} does not take model.size={size} ({reason}). Remove the key.") from error

    def lora_settings(self, targets: list[str] | None) -> dict[str, Any]:
        """By default, attention's queries and values are adapted, or in a model without attention the convolutions."""
        layers = dict(self.net.named_modules())
        attention = {name.rpartition(".")[2] for name, layer in layers.items() if isinstance(layer, nn.Linear)}
        convolutions = [name for name, layer in layers.items() if isinstance(layer, nn.Conv2d) and layer.groups == 1]
        return {
            "target_modules": targets or sorted(attention & ATTENTION_LAYERS) or convolutions,
            "modules_to_save": [HEAD] if HEAD in layers else None,
        }

    def forward(self, images: Tensor) -> Tensor:
        return self.net(pixel_values=self.preprocessing(images)).logits

    def require_pixels(self, images: Tensor) -> None:
        """Refuse a sample of the data if it is not from 0 to 1, since the preprocessing would clip it."""
        if self.crop.mean or self.crop.std:
            raise InputError(
                "model=hf_image_classifier takes pixels from 0 to 1, and normalises them itself. "
                "Remove augment.mean, augment.std and augment.subtract_mean."
            )
        low, high = images.min().item(), images.max().item()
        if low < -1e-3 or high > 1 + 1e-3:
            raise InputError(
                f"model=hf_image_classifier normalises pixels itself, and needs them from 0 to 1, not from {low:.3g} "
                f"to {high:.3g}. Save the images as bytes or in that range."
            )

    def save_preprocessing(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)

    def compare(self, net: Any, folder: Path) -> tuple[Tensor, Tensor]:
        if not self.preprocessing.agrees_with(load_processor(str(folder), None), self.shape[1:], self.crop):
            raise Differs("its image processor is not that of training")
        images = self.crop(torch.rand(2, *self.shape).to(next(self.parameters())), None)
        pixels = self.preprocessing(images)
        return self.net(pixel_values=pixels).logits.cpu(), net(pixel_values=pixels.cpu()).logits
