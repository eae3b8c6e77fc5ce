"""How a photo of any size becomes an image of a model's input size."""

import math
from typing import Annotated, Any, Literal, Self

from PIL import Image
from pydantic import BeforeValidator, Field, field_validator, model_validator

from advtransfer.core.errors import InputError
from advtransfer.core.settings import OneOrMany, Settings
from advtransfer.core.specs import parse_spec

# The names of Pillow's resampling filters.
Interpolation = Literal["bicubic", "bilinear", "nearest", "lanczos", "box", "hamming"]
# Without it, 224 / (224 / 232) could be rounded down to 231.
_SIZE_TOLERANCE = 1e-9
_MAX_RESIZED_PIXEL_COUNT = 2**25


class ResizePolicy(Settings):
    """A resize to the output size divided by `crop_pct`, followed by a center crop to the output size.

    Attributes:
        mode: "center" matches the shorter side, and "border" the longer one. "squash" matches both, and so changes
            the aspect ratio. "cover" is "center" with the longer side rounded to the nearest pixel, and the crop offset
            rounded down. With "none", an image of another size is an error.
        crop_pct: The output size as a fraction of the resized size.
        interpolation: The resampling filter.
        crop_rounding: How an offset between two pixels is rounded: to "even" in torchvision and timm, and "down" in
            transformers.
        fill: The 8-bit color of the padding, as one value or three.
    """

    mode: Literal["cover", "center", "squash", "border", "none"] = "cover"
    crop_pct: Annotated[float, Field(ge=0.1, le=2)] = 1.0
    interpolation: Interpolation = "bicubic"
    crop_rounding: Literal["even", "down"] = "even"
    fill: OneOrMany[Annotated[int, Field(ge=0, le=255)]] = (0,)

    def __str__(self) -> str:
        """Return the spec that `parse_resize_policy` converts to this policy."""
        settings = self.model_dump(mode="json", exclude={"mode"}, exclude_defaults=True)
        items = ",".join(f"{key}={value}".replace(" ", "") for key, value in settings.items())
        return f"{self.mode}:{items}" if items else self.mode

    def resize_image(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        """Return an `image` of mode L or RGB at the (width, height) `size`. An image of that size is unchanged."""
        if image.size == size:
            return image
        resampling = Image.Resampling[self.interpolation.upper()]
        resized_width, resized_height = self._compute_resized_size(image.size, size)
        x, y = self._compute_crop_offset(resized_width, size[0]), self._compute_crop_offset(resized_height, size[1])
        left, top, right, bottom = (
            max(x, 0),
            max(y, 0),
            min(x + size[0], resized_width),
            min(y + size[1], resized_height),
        )
        if self.mode == "cover" or resized_width * resized_height > _MAX_RESIZED_PIXEL_COUNT:
            # Resample only the crop region, so that an extreme aspect ratio cannot produce a huge intermediate image.
            x_scale, y_scale = image.width / resized_width, image.height / resized_height
            box = left * x_scale, top * y_scale, min(right * x_scale, image.width), min(bottom * y_scale, image.height)
            cropped = image.resize((right - left, bottom - top), resampling, box)
        else:
            cropped = image.resize((resized_width, resized_height), resampling).crop((left, top, right, bottom))
        if cropped.size == size:
            return cropped
        padded = Image.new("RGB", size, self.fill * (3 // len(self.fill))).convert(image.mode)
        padded.paste(cropped, (left - x, top - y))
        return padded

    def _compute_resized_size(self, source_size: tuple[int, int], output_size: tuple[int, int]) -> tuple[int, int]:
        """Return the size before the crop. All sizes are (width, height)."""
        source_width, source_height = source_size
        width, height = (max(1, math.floor(side / self.crop_pct + _SIZE_TOLERANCE)) for side in output_size)
        if self.mode == "squash":
            return width, height
        if self.mode == "cover":
            scale = max(width / source_width, height / source_height)
            return max(width, round(source_width * scale)), max(height, round(source_height * scale))
        if self.mode == "center" and width == height:
            return width * source_width // min(source_size), height * source_height // min(source_size)
        ratio = (max if self.mode == "border" else min)(source_width / width, source_height / height)
        return max(1, round(source_width / ratio)), max(1, round(source_height / ratio))

    def _compute_crop_offset(self, resized_length: int, output_length: int) -> int:
        """Return the start of the crop along one axis. It is negative if the axis is padded."""
        margin = resized_length - output_length
        is_rounded_down = margin < 0 or self.mode == "cover" or self.crop_rounding == "down"
        return int(margin / 2) if is_rounded_down else round(margin / 2)

    @field_validator("crop_pct", mode="before")
    @classmethod
    def _parse_fraction(cls, value: Any) -> Any:
        if not isinstance(value, str) or "/" not in value:
            return value
        numerator, _, denominator = value.partition("/")
        try:
            return float(numerator) / float(denominator)
        except (ValueError, ZeroDivisionError):
            raise InputError(f"Cannot parse {value!r}. Use a value such as 0.875 or 224/256.") from None

    @model_validator(mode="after")
    def _validate_fill(self) -> Self:
        if len(self.fill) not in (1, 3):
            raise InputError(f"fill must have 1 or 3 values, got {list(self.fill)}.")
        return self


def parse_resize_policy(value: Any) -> Any:
    """Convert a spec such as "center:crop_pct=0.875", or a mapping, to a policy. Return other values unchanged."""
    if isinstance(value, str):
        mode, settings = parse_spec(value)
        if "mode" in settings:
            raise InputError(f"Spec '{value}' sets mode twice. Write it only before the colon.")
        value = {"mode": mode, **settings}
    return ResizePolicy(**value) if isinstance(value, dict) else value


# For a model without a pipeline of its own. Run directories of release 0.4.0 use it for every model.
DEFAULT_RESIZE_POLICY = ResizePolicy()
# The type of a `resize` setting.
ResizeSetting = Annotated[ResizePolicy | None, BeforeValidator(parse_resize_policy)]
