"""Resizes images to a network's input shape, (height, width, channels)."""

from typing import Literal

import numpy as np
from PIL import Image

from minidl.config import Options, Positive
from minidl.data.encoders.images.channels import split_into_planes
from minidl.formats.raster import DecodedImage
from minidl.utils.shapes import Shape


class ResizeOptions(Options):
    """How an image becomes the network's input."""

    resize: Literal["crop", "pad", "stretch", "tile"] = "crop"
    crop_fraction: Positive = 1.0
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    zoom: Positive = 1.0
    white: Positive = 255.0
    """The raw value that stands for white."""
    pages: Literal["slices", "channels"] = "slices"
    """What the pages of a file are."""

    def compute_resized_size(self, size: Shape, input_shape: Shape) -> Shape:
        """Return the height and width to which an image of `size` is resized, before any padding."""
        if self.resize in ("crop", "stretch"):
            return input_shape[:2]
        scale = (
            self.zoom if self.resize == "tile" else min(input_shape[0] / size[0], input_shape[1] / size[1])
        )
        return tuple(max(1, round(side * scale)) for side in size)


def resize_image(image: DecodedImage, input_shape: Shape, options: ResizeOptions, name: str) -> np.ndarray:
    """Return `image` as (height, width, channels), at the network's scale and with its channels.

    The dtype is uint8 for an 8-bit image, and otherwise float32. `name` identifies the image in errors.
    """
    channel_count = input_shape[-1]
    planes = []
    for plane in split_into_planes(image, channel_count, name):
        planes.append(np.atleast_3d(np.asarray(_resize_plane(plane, input_shape, options))))
    values = planes[0] if len(planes) == 1 else np.concatenate(planes, -1)
    if values.shape[-1] != channel_count:
        values = values.repeat(channel_count, -1)
    if options.white != 255:
        values = values * np.float32(options.white / 255)
    return values


def resize_and_pad_image(
    image: DecodedImage, input_shape: Shape, options: ResizeOptions, name: str
) -> np.ndarray:
    """Return the result of `resize_image` centered in `input_shape`, and padded with its mean color."""
    return pad_image(resize_image(image, input_shape, options, name), input_shape)


def pad_image(values: np.ndarray, min_shape: Shape) -> np.ndarray:
    """Return `values` (height, width, channels) centered in at least `min_shape`, on their mean color."""
    shape = tuple(map(max, values.shape, min_shape, strict=True))
    if values.shape == shape:
        return values
    height, width = values.shape[:2]
    top = (shape[0] - height) // 2
    left = (shape[1] - width) // 2
    padded = np.full(shape, values.mean((0, 1)), values.dtype)
    padded[top : top + height, left : left + width] = values
    return padded


def _resize_plane(plane: Image.Image, input_shape: Shape, options: ResizeOptions) -> Image.Image:
    """Return `plane` resized for `input_shape`, and center-cropped if `options` requests that."""
    height, width = options.compute_resized_size((plane.height, plane.width), input_shape)
    if (width, height) == plane.size and options.crop_fraction == 1:
        return plane
    crop_box = None
    if options.resize == "crop":
        scale = options.crop_fraction * min(plane.width / width, plane.height / height)
        left = max(0, (plane.width - width * scale) / 2)
        top = max(0, (plane.height - height * scale) / 2)
        crop_box = (left, top, plane.width - left, plane.height - top)
    return plane.resize((width, height), Image.Resampling[options.interpolation.upper()], crop_box)
