"""Models of transformers and of timm that classify images."""

import copy
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fl_experiments.data.augment import Crop
from fl_experiments.data.dataset import Spec
from fl_experiments.errors import InputError, first_line, import_extra, suggest
from fl_experiments.models.backbone import Backbone, describe_head
from fl_experiments.models.common import require_images
from fl_experiments.models.export import ExportMismatch
from fl_experiments.models.heads import Head
from fl_experiments.models.image_processing import (
    Preprocessing,
    cropping_processor,
    is_timm,
    load_processor,
    timm_processor,
    warps,
)
from fl_experiments.models.loading import quiet_transformers, random_net, with_timms_weights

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
    option = "hf_image_classifier"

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
        self.shape = require_images(spec, self.option, smallest=2)
        if self.shape[0] not in (1, 3):
            raise InputError(
                f"model={self.option} takes 1 or 3 channels, but this data has {self.shape[0]}. Use model=cnn."
            )
        super().__init__(name, lora, save_base)
        if pretrained:
            self.load(resumed_frozen, Head.for_data(spec, head))
        elif self.lora or not save_base:
            raise InputError("model.pretrained=false leaves no base for model.lora or model.save_base. Remove one.")
        else:
            try:
                self.net = self.untrained_net(Head.for_data(spec, head), size)
            except (OSError, ValueError, ImportError) as error:
                raise self.load_failure(error) from error
        self.pretrained = pretrained
        self.align_crop = align_crop
        self.crop = Crop()
        describe_head(self, spec)
        with quiet_transformers():
            self.base_processor = self.expected_processor(size)
            self.processor = self.base_processor
            self.preprocessing = Preprocessing(self.processor, *self.shape[1:])
        if size is not None:
            self._require_size(size)
        if self.lora and is_timm(self.processor):
            self._require_used_adapters()

    def untrained_net(self, head: Head, size: int | None) -> Any:
        """The named architecture with random weights."""
        return random_net(self.auto_class, self.name, **head.settings())

    def expected_processor(self, size: int | None) -> Any:
        """The image processor that the model's weights expect."""
        return load_processor(self.name, size)

    @quiet_transformers()
    def follow(self, uncropped: Spec, crop: Crop) -> None:
        """Make the exported processor repeat the centre crops that a run applies before the model gets an image.

        Those are the crop of `augment.crop`, and the one with which `data=images` cuts a file to a square.
        """
        self.shape = require_images(uncropped, self.option, smallest=2)
        self.crop = crop
        _, height, width = self.shape
        squares_files = uncropped.encoding.get("source") == "images" and height == width
        self.processor = self.base_processor
        self.preprocessing = Preprocessing(self.base_processor, *crop.seen(uncropped).shape[1:])
        needs_crop = crop.size or (squares_files and warps(self.base_processor))
        if not needs_crop:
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

    @torch.no_grad()
    def _require_used_adapters(self) -> None:
        """Some of timm's models, such as BEiT, read a layer's weight without calling the layer."""
        called = set[nn.Module]()
        adapters = {layer: name for name, layer in self.net.named_modules() if ".lora_A." in name}
        with ExitStack() as hooks:
            for layer in adapters:
                hooks.enter_context(layer.register_forward_pre_hook(lambda module, _: called.add(module)))
            self.eval()(torch.zeros(1, *self.shape))
        if unused := [name for layer, name in adapters.items() if layer not in called]:
            layer_name = unused[0].partition(".lora_A.")[0].rpartition(".")[2]
            raise InputError(
                f"{self.name} never calls its layer {layer_name}, so LoRA would not train there. "
                "Name other layers, as in model.lora.targets=[fc1,fc2]."
            )

    def lora_settings(self, targets: list[str] | None) -> dict[str, Any]:
        """By default, attention's queries and values are adapted, or in a model without attention the convolutions."""
        layers = dict(self.net.named_modules())
        timm_heads = getattr(self.net.config, "pretrained_cfg", {}).get("classifier") or []
        if isinstance(timm_heads, str):
            timm_heads = [timm_heads]
        heads = [HEAD, *(f"timm_model.{name}" for name in timm_heads)]
        linear_names = {name.rpartition(".")[2] for name, layer in layers.items() if isinstance(layer, nn.Linear)}
        convolutions = [
            name
            for name, layer in layers.items()
            if isinstance(layer, nn.Conv2d) and layer.groups == 1 and name not in heads
        ]
        return {
            "target_modules": targets or sorted(linear_names & ATTENTION_LAYERS) or convolutions,
            "modules_to_save": [name for name in heads if name in layers] or None,
        }

    def forward(self, images: Tensor) -> Tensor:
        return self.net(pixel_values=self.preprocessing(images)).logits

    def require_pixels(self, images: Tensor) -> None:
        """Refuse a sample of the data if it is not from 0 to 1, since the preprocessing would clip it."""
        if self.crop.mean or self.crop.std:
            raise InputError(
                f"model={self.option} takes pixels from 0 to 1, and normalises them itself. "
                "Remove augment.mean, augment.std and augment.subtract_mean."
            )
        low = images.min().item()
        high = images.max().item()
        if low < -1e-3 or high > 1 + 1e-3:
            raise InputError(
                f"model={self.option} normalises pixels itself, and needs them from 0 to 1, not from {low:.3g} "
                f"to {high:.3g}. Save the images as bytes or in that range."
            )

    def save_preprocessing(self, folder: Path) -> None:
        if not is_timm(self.processor):
            self.processor.save_pretrained(folder)
            return
        config = copy.deepcopy(self.net.config)  # timm keeps its preprocessing in the model's config
        config.pretrained_cfg |= self.processor.data_config | {"num_classes": config.num_labels}
        for key in ("test_input_size", "test_crop_pct"):
            config.pretrained_cfg.pop(key, None)
        config.save_pretrained(folder)
        if (file := folder / "model.safetensors").exists():  # under timm's own names, both libraries open it
            tensors = safetensors.torch.load(file.read_bytes())
            tensors = {key.removeprefix("timm_model."): tensor for key, tensor in tensors.items()}
            safetensors.torch.save_file(tensors, file, {"format": "pt"})

    def compare(self, net: Any, folder: Path) -> tuple[Tensor, Tensor]:
        exported = load_processor(str(folder), None)
        if not self.preprocessing.agrees_with(exported, self.shape[1:], self.crop):
            raise ExportMismatch("its image processor is not that of training")
        images = self.crop(torch.rand(2, *self.shape).to(next(self.parameters())), None)
        pixels = self.preprocessing(images)
        return self.net(pixel_values=pixels).logits.cpu(), net(pixel_values=pixels.cpu()).logits


class Timm(ImageClassifier):
    """A model of timm's by its own name, such as `resnet18` or `resnet18.a1_in1k`, or from the hub or a folder."""

    option = "timm"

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
    ) -> None:
        if name is None:
            raise InputError("Set model.name to one of timm's models, such as resnet18.")
        name = _timm_source(name, pretrained)
        super().__init__(spec, name, lora, size, pretrained, save_base, resumed_frozen, head=head, align_crop=True)

    def untrained_net(self, head: Head, size: int | None) -> Any:
        """A name of timm's needs no download. A model with a fixed input size, such as a ViT, is built for `size`."""
        import timm
        import transformers

        if _is_folder_or_repository(self.name):
            return super().untrained_net(head, size)
        settings = (timm.get_pretrained_cfg(self.name) or timm.models.PretrainedCfg()).to_dict(remove_source=True)
        config = transformers.TimmWrapperConfig(
            architecture=self.name.partition(".")[0],
            pretrained_cfg=settings,
            model_args={"img_size": size} if size and settings["fixed_input_size"] else None,
            **head.settings(),
        )
        return with_timms_weights(transformers.TimmWrapperForImageClassification(config))

    def expected_processor(self, size: int | None) -> Any:
        if not hasattr(self.net.config, "pretrained_cfg"):
            raise InputError(f"{self.name} is not in timm's format. Use model=hf_image_classifier.")
        return timm_processor(self.net.config.pretrained_cfg, size)


def _is_folder_or_repository(name: str) -> bool:
    """Whether this names a folder or a repository on the hub."""
    return "/" in name or Path(name).is_dir()


def _timm_source(name: str, pretrained: bool) -> str:
    """The folder or repository that holds the weights. Without `pretrained`, a name of timm's stays as it is."""
    try:
        timm = import_extra("timm", "timm", "model=timm")
    except RuntimeError as error:
        raise InputError(
            f"timm does not import ({first_line(error)}). Install the torchvision that was built for your torch."
        ) from error
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if _is_folder_or_repository(name):
        return name
    known = timm.list_models() + timm.list_pretrained()
    if name not in known:
        raise InputError(f"timm has no model '{name}'. {suggest(name, known)}")
    if not pretrained:
        return name
    if source := getattr(timm.get_pretrained_cfg(name), "hf_hub_id", None):
        return source
    raise InputError(f"timm has no weights for {name} on the hub. Set model.pretrained=false.")
