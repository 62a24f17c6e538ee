"""A Hugging Face image processor as tensor operations, which run on the model's device for a whole batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fl_experiments.data.augment import Crop
from fl_experiments.errors import InputError, first_line

TOLERANCE = 3 / 255
"""In shares of the range of a pixel. A processor rounds to bytes after each direction of resizing."""
WARPED_FROM = 384
"""ConvNeXt's processor, which ResNets use too, does not crop from this side on."""


def load_processor(name: str, size: int | None) -> Any:
    """The image processor of a hub model or a folder. With a `size`, its sizes are scaled to give that side."""
    # Some versions of transformers offer this class at their top level only where torchvision is installed.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        if size is None:
            return processor
        if is_timm(processor):
            return timm_processor(processor.data_config, size)
        _, *usual_sides = _run_processor(processor, np.zeros((32, 32, 3), np.uint8)).shape
        factor = size / min(usual_sides)
        scaled = {}
        for key in ("size", "crop_size"):
            if sides := _sides(processor, key):
                scaled[key] = {side: round(length * factor) for side, length in sides.items()}
        return AutoImageProcessor.from_pretrained(name, trust_remote_code=False, **scaled)
    except (OSError, ValueError, ImportError) as error:
        raise InputError(
            f"The image processor of model.name={name} does not load ({first_line(error)}). "
            "Name a transformers model for images, whose folder has a preprocessor_config.json."
        ) from error


def is_timm(processor: Any) -> bool:
    """Whether this is a processor of timm's, which holds torchvision's transforms in place of the usual keys."""
    return hasattr(processor, "data_config")


def timm_processor(settings: Mapping[str, Any], size: int | None) -> Any:
    """The processor for a `pretrained_cfg` of timm's. With a `size`, it gives images whose shorter side is that."""
    import transformers

    channels, *sides = settings["input_size"]
    if size:
        sides = [round(side * size / min(sides)) for side in sides]
    return transformers.TimmWrapperImageProcessor({**settings, "input_size": (channels, *sides)})


def warps(processor: Any) -> bool:
    """Whether the processor stretches an oblong image to a square."""
    height, width = _resized_sides(processor, 100, 200)
    return height == width


def cropping_processor(processor: Any, height: int, width: int, side: int) -> Any:
    """A processor that acts on whole height × width images as `processor` does on their central side × side square.

    Processors resize to whole pixels and crop afterwards, so the square is matched only to about a pixel. This takes
    the smallest resize at which no pixel outside the square is read. It gives None if there is no such size, as can
    happen for a square of a few pixels.
    """
    import transformers

    on_square = Preprocessing(processor, side, side)
    kept = {"height": len(on_square.rows), "width": len(on_square.columns)}
    nearest = round(min(height, width) * max(_resized_sides(processor, side, side)) / side)

    def stays_inside(shortest_edge: int) -> bool:
        axes = zip((height, width), _scaled_sides(height, width, shortest_edge), kept.values(), strict=True)
        for pixels, resized, count in axes:
            weights = _resampling(pixels, resized, count, processor)
            if weights.count_nonzero() > _centre(weights, side).count_nonzero():
                return False
        return True

    shortest_edge = next(filter(stays_inside, range(nearest, 4 * nearest)), None)
    if shortest_edge is None:
        return None
    if is_timm(processor):  # it resizes to its size over `crop_pct`, rounded down
        share = min(kept.values()) / (shortest_edge + 0.5)
        return timm_processor(processor.data_config | {"crop_mode": "center", "crop_pct": share}, None)
    framing = {"do_resize": True, "size": {"shortest_edge": shortest_edge}, "do_center_crop": True, "crop_size": kept}
    gains = on_square.colours.diagonal()
    if not torch.equal(on_square.colours, gains.diag()):  # only its own class exchanges the channels
        return type(processor).from_dict(processor.to_dict() | framing)
    mean = -on_square.black.flatten() / gains
    colours = {"image_mean": mean.tolist(), "image_std": (1 / gains).tolist()}
    # This class does nothing but resize, crop and normalise, while a model's own may ignore the keys for cropping.
    return transformers.BitImageProcessor(resample=processor.resample, **framing, **colours)


class Preprocessing(nn.Module):
    """Resizes, crops and normalises images of one height and width as a processor does, but without its rounding.

    It takes pixels from 0 to 1, in one channel or three. A processor that does anything else is refused.
    """

    rows: Tensor
    columns: Tensor
    black: Tensor
    colours: Tensor

    def __init__(self, processor: Any, height: int, width: int) -> None:
        super().__init__()
        # Plain images of black, red, green and blue show what the processor does to colours.
        plain = [np.full((height, width, 3), colour, np.uint8) for colour in 255 * np.eye(4, 3, -1)]
        try:
            outputs = torch.stack([_run_processor(processor, image) for image in plain])
            _, _, out_height, out_width = outputs.shape
            resized_height, resized_width = _resized_sides(processor, height, width)
        except (ValueError, KeyError) as error:
            raise _unsupported(processor) from error
        black, *primaries = outputs[:, :, out_height // 2, out_width // 2]
        tensors = {
            "rows": _resampling(height, resized_height, out_height, processor),
            "columns": _resampling(width, resized_width, out_width, processor),
            "black": black.view(-1, 1, 1),
            "colours": torch.stack(primaries, 1) - black[:, None],
        }
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.clone(), persistent=False)
        if not self.agrees_with(processor, (height, width), Crop()):
            raise _unsupported(processor)

    def forward(self, images: Tensor) -> Tensor:
        # Bicubic resizing overshoots at edges, which bytes cannot hold. Pillow takes the width first.
        images = (images @ self.columns.T).clamp(0, 1)
        images = (self.rows @ images).clamp(0, 1)
        images = images.expand(-1, 3, -1, -1)
        return torch.einsum("oc,nchw->nohw", self.colours, images).contiguous() + self.black

    def within(self, side: int) -> "Preprocessing":
        """Make it take only the central square of its images, which must hold all the pixels that it reads."""
        self.rows = _centre(self.rows, side).clone()
        self.columns = _centre(self.columns, side).clone()
        return self

    def agrees_with(self, processor: Any, sides: Sequence[int], crop: Crop) -> bool:
        """Whether, on a test image with these sides, the crop followed by this module equals the processor."""
        y, x = np.mgrid[: sides[0], : sides[1]]
        waves = [np.sin(turns * x / x.max()) * np.cos((20 - turns) * y / y.max()) for turns in (5, 9, 14)]
        image = (128 + 100 * np.stack(waves, -1)).astype(np.uint8)
        pixels = torch.from_numpy(image).permute(2, 0, 1)[None].to(self.rows) / 255
        ours = self(crop(pixels, None))[0].cpu()
        theirs = _run_processor(processor, image)
        limit = TOLERANCE * self.colours.abs().max().item()
        return ours.shape == theirs.shape and (ours - theirs).abs().max().item() <= limit


def _run_processor(processor: Any, image: np.ndarray) -> Tensor:
    return processor(Image.fromarray(image), return_tensors="pt")["pixel_values"][0].float()


def _sides(processor: Any, key: str) -> dict[str, int]:
    """The lengths that are set in the processor's `size` or `crop_size`, such as `height` or `shortest_edge`."""
    sides = dict(getattr(processor, key, None) or {})
    return {side: length for side, length in sides.items() if length}


def _resized_sides(processor: Any, height: int, width: int) -> tuple[int, int]:
    """The height and width to which the processor resizes, before it crops the centre."""
    if is_timm(processor):
        resize = processor.val_transforms.transforms[0]
        resized = resize(Image.new("L", (width, height)))
        return resized.height, resized.width
    if not getattr(processor, "do_resize", False):
        return height, width
    sides = _sides(processor, "size")
    share = getattr(processor, "crop_pct", None)
    if "height" in sides:
        return int(sides["height"] / (share or 1)), int(sides["width"] / (share or 1))
    if share and sides["shortest_edge"] >= WARPED_FROM:
        return sides["shortest_edge"], sides["shortest_edge"]
    return _scaled_sides(height, width, int(sides["shortest_edge"] / (share or 1)))


def _scaled_sides(height: int, width: int, short: int) -> tuple[int, int]:
    """The height and width of an image whose shorter side is resized to `short`."""
    long = int(short * max(height, width) / min(height, width))
    return (short, long) if height <= width else (long, short)


def _resampling(pixels: int, resized: int, kept: int, processor: Any) -> Tensor:
    """The kept × pixels matrix that resizes a line of pixels and crops its centre. Pillow gives the weights."""
    if is_timm(processor):
        resample = Image.Resampling[processor.data_config["interpolation"].upper()]
        start = round((resized - kept) / 2)
    else:
        resample = Image.Resampling(processor.resample)
        start = (resized - kept) // 2
    weights = Image.fromarray(np.eye(pixels, dtype=np.float32)).resize((pixels, resized), resample)
    return torch.from_numpy(np.array(weights.crop((0, start, pixels, start + kept))))


def _centre(weights: Tensor, side: int) -> Tensor:
    """The part of a resampling matrix that reads so many central pixels."""
    start = (weights.shape[1] - side) // 2
    return weights[:, start : start + side]


def _unsupported(processor: Any) -> InputError:
    return InputError(
        f"The model's {type(processor).__name__} does more than to resize, crop and normalise an image, and only "
        "those are supported. Set model.name to another model, such as a ViT, DINOv2, ConvNeXt or ResNet."
    )
