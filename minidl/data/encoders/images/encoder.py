"""The encoder of images: from files, file contents, Pillow images or arrays."""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from PIL import Image

from minidl.config import to_plain_data
from minidl.data.cache import decode_cached
from minidl.data.encoder import register_encoder
from minidl.data.encoders.images.channels import SCALE_16_TO_8_BITS, stack_pages_as_channels
from minidl.data.encoders.images.heat_maps import ResizedCanvas
from minidl.data.encoders.images.onnx_export import export_resizing
from minidl.data.encoders.images.resizing import ResizeOptions, resize_and_pad_image, resize_image
from minidl.data.encoders.images.tiling import TileCanvas
from minidl.data.encoders.values import ValuesEncoder, is_array_file, name_samples, read_array_file
from minidl.data.image_signatures import compute_signatures
from minidl.data.listing import list_input_files
from minidl.data.manifest import Decoder, Manifest, concatenate_manifests, get_paths
from minidl.data.samples import Samples
from minidl.errors import UserError
from minidl.formats.file_types import FileType
from minidl.formats.image import IMAGE_FILES, convert_pillow_image, read_image_pages
from minidl.formats.raster import DecodedImage, Raster, can_have_alpha, get_image_size
from minidl.layers import TensorSpec

type ImageSource = str | bytes | Image.Image | np.ndarray
"""A path, a file's content, a Pillow image, or one (height, width[, channels]) array."""

# For an image with fewer values, computing signatures in bulk is faster than caching them.
_MIN_VALUES_TO_CACHE_SIGNATURES = 2**14
_MAX_12_BIT_VALUE = 4095 / SCALE_16_TO_8_BITS
_MIN_8_BIT_MAXIMUM = 4 * _MAX_12_BIT_VALUE  # a training set that is darker may itself have 12 bits
_JPEG_OVERSAMPLING = 2  # a JPEG decoded at twice the input size is resized almost as the full one is


class InputItem(NamedTuple):
    """One image given to `predict`, or a batch of them."""

    names: list[str]
    source: ImageSource
    is_batch: bool = False
    """Whether `source` is an array with a leading sample axis."""


@register_encoder("pictures")
class ImageEncoder(ValuesEncoder):
    """Images of (height, width, channels), standardized by channel."""

    file_type: ClassVar[FileType] = IMAGE_FILES

    framing: ResizeOptions | None = None
    """How a file is resized. Without it, the model takes only arrays."""
    from_files: bool = False
    """Whether the model was trained on files, and so resizes arrays as it does files."""
    palette: list[int] = []
    """The palette of the training masks, for the masks that `predict` writes."""
    decoder_version: Literal[1, 2] = 1
    """Version 1, of models up to format 2, ignores some TIFF tags and draws annotations in file order."""

    def fit(self, raw: np.ndarray, rows: np.ndarray, options: Mapping[str, Any]) -> None:
        super().fit(raw, rows, options)
        self.decoder_version = 2
        if self.framing is None and raw.dtype == np.uint8 and self.shape[-1] in (1, 3):
            self.framing = ResizeOptions(resize="stretch")  # so that `predict` accepts image files too

    def prepare_for_files(self, default_options: ResizeOptions) -> ResizeOptions:
        """Return how files are resized. An unfitted encoder records that it is trained on files."""
        if len(self.shape) != 3:
            raise UserError(f"images require a data layer with `image_conf`, got the shape {self.shape}")
        is_fitted = self.range is not None or self.mean != [0.0]
        if not is_fitted:
            self.framing = self.framing or default_options
            self.from_files = True
            self.decoder_version = 2
        if self.framing is None:
            raise UserError(f"this model takes arrays of shape {self.shape}, not image files")
        return self.framing

    def read_pages(self, source: ImageSource, name: str, min_side: int | None = None) -> list[DecodedImage]:
        """Return the slices of `source` at their own size; a JPEG may be reduced down to `min_side`."""
        if isinstance(source, np.ndarray):
            values = np.atleast_3d(source)
            return [Raster(values, has_alpha=can_have_alpha(values))]
        if isinstance(source, Image.Image):
            return [convert_pillow_image(source)]
        pages = read_image_pages(source, name, min_side, self.decoder_version)
        if self.framing and self.framing.pages == "channels":
            return [stack_pages_as_channels(pages, name)]
        return pages

    def decode_image(self, source: ImageSource, name: str) -> np.ndarray:
        """Return the raw samples of `source`, (slices, *shape), for training and for `predict` alike."""
        assert self.framing is not None
        pages = self.read_pages(source, name, _JPEG_OVERSAMPLING * max(self.shape[:2]))
        images = [resize_and_pad_image(page, self.shape, self.framing, name) for page in pages]
        return images[0][None] if len(images) == 1 else np.stack(images)

    def decode_cells(self, cells: list[str], origin: Path) -> Samples:
        """Decode the files `cells` for training or evaluation. `origin` is part of the cache's key."""
        resize_options = self.prepare_for_files(ResizeOptions(resize="pad"))
        caches_signatures = math.prod(self.shape) > _MIN_VALUES_TO_CACHE_SIGNATURES

        def decode_file(path: str) -> Samples:
            images = self.decode_image(path, path)
            return Samples(images, signatures=compute_signatures(images) if caches_signatures else None)

        settings = [self.shape, resize_options.get_option_values(), self.decoder_version]
        return decode_cached(cells, decode_file, origin, settings)

    def detect_outliers(self, raw: np.ndarray) -> dict[str, np.ndarray]:
        outliers = super().detect_outliers(raw)
        was_trained_on_8_bits = self.from_files and self.bounds is None
        if not was_trained_on_8_bits or not self.range or max(self.range[1]) <= _MIN_8_BIT_MAXIMUM:
            return outliers
        is_12_bit = np.zeros(len(raw), bool)
        if raw.dtype != np.uint8:
            maxima = raw.reshape(len(raw), -1).max(1)
            is_12_bit = (maxima > 0) & (maxima <= _MAX_12_BIT_VALUE)
        return {"its bit depth: training had 8 bits, and this has 12 bits stored as 16": is_12_bit} | outliers

    def picture(self, raw: np.ndarray) -> np.ndarray:
        """Return the first sample of `raw` as gray or RGB bytes."""
        return self._render_preview(self.reshape_samples(raw)[0])

    def _render_preview(self, image: np.ndarray) -> np.ndarray:
        """Return RGB, or else the first channel, as bytes. Other ranges than 8-bit ones are stretched."""
        if image.shape[-1] != 3:
            image = image[..., :1]
        if self.framing and self.framing.white == 255 and image.dtype == np.uint8:
            return image
        shifted = image.astype(np.float64) - image.min()
        return (shifted * 255 / (shifted.max() or 1)).astype(np.uint8)

    # Prediction.

    def read_new(self, given: Any, options: Mapping[str, Any]) -> Manifest:
        """List one prediction for each image in `given`: paths, bytes, Pillow images or arrays."""
        items: list[InputItem] = []
        for item in self._list_items(given, options):
            items += self._split_batch(item) if item.is_batch and self._requires_resizing(item) else [item]
        manifests = []
        for is_batch, group in itertools.groupby(items, lambda item: item.is_batch):
            run = list(group)
            names = [name for item in run for name in item.names]
            if is_batch:
                manifests.append(
                    Manifest.from_arrays(self.name, names, [np.asarray(item.source) for item in run])
                )
            else:
                manifests.append(Manifest.from_references(self.name, names, run, self._decode_item))
        return concatenate_manifests(manifests)

    def read_new_cells(self, cells: list[str], options: Mapping[str, Any]) -> Manifest:
        return self.read_new(cells, options)

    def read_new_tiled(self, given: Any, options: Mapping[str, Any]) -> Manifest:
        """Like `read_new`, but each image keeps its size, and is cut into tiles with a canvas."""
        items: list[InputItem] = []
        for item in self._list_items(given, options):
            items += self._split_batch(item) if item.is_batch else [item]
        return Manifest.from_references(
            self.name, [item.names[0] for item in items], items, self._create_tile_decoder(), prefetch=False
        )

    def _create_tile_decoder(self) -> Decoder[InputItem]:
        return self._decode_tiles

    def read_new_with_canvases(self, given: Any, options: Mapping[str, Any]) -> Manifest:
        """Like `read_new`, but each image has a canvas, on which a map of the input can be drawn."""
        names, references = [], []
        for item in self._list_items(given, options):
            is_raw = item.is_batch and not self._requires_resizing(item)
            for image in self._split_batch(item) if item.is_batch else [item]:
                names += image.names
                references.append((image, is_raw))

        def decode_image(reference: tuple[InputItem, bool]) -> Samples:
            image, is_raw = reference
            raw = np.asarray(image.source)[None] if is_raw else self._decode_item(image).inputs
            framing = self.framing if self.framing and not is_raw else ResizeOptions(resize="stretch")
            read_previews = functools.partial(self._read_previews, image)
            return Samples(raw, canvas=ResizedCanvas(self.shape, framing, read_previews))

        return Manifest.from_references(self.name, names, references, decode_image)

    def _list_items(self, given: Any, options: Mapping[str, Any]) -> list[InputItem]:
        """Return the inputs in `given`: paths, arrays, file contents or Pillow images, alone or in a list."""
        is_list_of_images = isinstance(given, list | tuple) and all(map(_is_image_source, given))
        if not _is_image_source(given) and not (is_list_of_images and given):
            given = np.asarray(given)
        items: list[InputItem] = []
        for index, source in enumerate(given if isinstance(given, list | tuple) else [given]):
            if isinstance(source, np.ndarray):
                batch = self._add_sample_axis(source[None] if is_list_of_images else source)
                items.append(InputItem(name_samples(batch, "input", index), batch, is_batch=True))
            elif isinstance(source, bytes | Image.Image):
                items.append(InputItem([f"input[{index}]"], source))
            else:
                items += self._list_path_items(get_paths(source)[0], options)
        for item in items:
            if self.framing is None and not item.is_batch:
                raise UserError(f"{item.names[0]}: this model takes arrays of shape {self.shape}, as .npy")
        return items

    def _list_path_items(self, path: str, options: Mapping[str, Any]) -> list[InputItem]:
        if is_array_file(path) and not IMAGE_FILES.matches(path):
            batch = self._add_sample_axis(read_array_file(path, self.name, options))
            return [InputItem(name_samples(batch, path), batch, is_batch=True)]
        paths = list_input_files([path], IMAGE_FILES) if self.framing else [path]
        return [InputItem([image_path], image_path) for image_path in paths]

    def _add_sample_axis(self, array: np.ndarray) -> np.ndarray:
        """Return `array` with a leading axis of samples, unless it has one."""
        has_image_axes = array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in (self.shape[-1], 2, 3, 4))
        is_batch = array.shape[1:] in (self.shape[:2], (math.prod(self.shape),))
        return array[None] if array.shape == self.shape or (has_image_axes and not is_batch) else array

    def _requires_resizing(self, item: InputItem) -> bool:
        """Return whether the batch `item` holds images that are converted as the training files were."""
        batch = np.asarray(item.source)
        if not self.from_files or self.framing is None or batch.ndim not in (3, 4):
            return False
        if batch.dtype == np.uint8:
            return batch.shape[1:] != self.shape or self.framing.crop_fraction < 1
        # Floats given to a model of 8-bit images have no known range, so they must have the input's shape.
        was_trained_on_deep_images = self.bounds is not None
        is_deep_dtype = batch.dtype.kind == "f" or batch.dtype == np.int16
        return batch.dtype == np.uint16 or (is_deep_dtype and was_trained_on_deep_images)

    def _split_batch(self, item: InputItem) -> Iterator[InputItem]:
        """Yield each image of the batch `item`, with its channels last."""
        batch = np.asarray(item.source)
        channel_count = self.shape[-1]
        with contextlib.suppress(UserError):
            batch = self.reshape_samples(batch)
        if batch.ndim == 4 and batch.shape[1] == channel_count != batch.shape[-1] and batch.shape[-1] > 4:
            batch = np.moveaxis(batch, 1, -1)
        for name, image in zip(item.names, batch, strict=True):
            yield InputItem([name], image)

    def _decode_item(self, item: InputItem) -> Samples:
        return Samples(self.decode_image(item.source, item.names[0]))

    def _decode_tiles(self, item: InputItem) -> Samples:
        pages, original_size = self._read_full_pages(item, keep_size=not self.from_files)
        read_previews = functools.partial(self._read_previews, item)
        canvas = TileCanvas(pages, original_size, self.shape, self.palette, read_previews)
        return Samples(canvas.tiles, canvas=canvas)

    def _read_previews(self, item: InputItem) -> list[np.ndarray]:
        pages, _ = self._read_full_pages(item, keep_size=True)
        return list(map(self._render_preview, pages))

    def _read_full_pages(self, item: InputItem, keep_size: bool) -> tuple[list[np.ndarray], tuple[int, ...]]:
        """Return the slices of `item`, at the training scale unless `keep_size`, and their original size."""
        (name,), source, _ = item
        source = self._validate_source(source, name)
        if isinstance(source, np.ndarray) and not self.from_files:
            return [source], source.shape[:2]
        assert self.framing is not None
        resize_options = ResizeOptions(resize="tile", white=self.framing.white) if keep_size else self.framing
        pages = self.read_pages(source, name)
        sizes = set(map(get_image_size, pages))
        if len(sizes) > 1:
            raise UserError(f"{name}: its pages differ in size; save each as a separate file")
        return [resize_image(page, self.shape, resize_options, name) for page in pages], sizes.pop()

    def _validate_source(self, source: ImageSource, name: str) -> ImageSource:
        """Return `source`; an array as (height, width, channels), in a dtype that files have if need be."""
        if not isinstance(source, np.ndarray):
            return source
        values = np.atleast_3d(source)
        if values.ndim != 3 or (not self.from_files and values.shape[-1] != self.shape[-1]):
            raise UserError(
                f"{name} has the shape {source.shape}, but the network needs (H, W, {self.shape[-1]})"
            )
        if not self.from_files or values.dtype in (np.uint8, np.uint16, np.int16):
            return values
        return values.astype(np.float32)

    # ONNX export.

    def _get_exported_resize_options(self) -> ResizeOptions | None:
        """Return the resizing that an exported graph performs. Tiling is left to its client."""
        is_exported = self.from_files and self.framing is not None and self.framing.resize != "tile"
        return self.framing if is_exported else None

    def get_onnx_inputs(self, name: str) -> dict[str, TensorSpec]:
        if self._get_exported_resize_options():
            return {name: TensorSpec((-1, -1, self.shape[-1]))}
        return super().get_onnx_inputs(name)

    def export_onnx(self, graph: Any, *inputs: str) -> str:
        (x,) = inputs
        if resize_options := self._get_exported_resize_options():
            x = export_resizing(graph, x, self.shape, resize_options)
        return super().export_onnx(graph, x)

    def generate_onnx_samples(
        self, rng: np.random.Generator, count: int
    ) -> tuple[list[np.ndarray], np.ndarray]:
        resize_options = self._get_exported_resize_options()
        if not resize_options:
            return super().generate_onnx_samples(rng, count)
        size = [max(1, round(side * rng.uniform(0.6, 2))) for side in self.shape[:2]]
        noise = rng.standard_normal((count, *size, self.shape[-1]))
        images = (noise * np.array(self.std) + self.mean).astype(np.float32)
        resized = [resize_and_pad_image(Raster(image), self.shape, resize_options, "") for image in images]
        return [images], self.encode(np.stack(resized))

    def get_client_steps(self) -> dict[str, Any]:
        if self.framing is None:
            return {}
        decoding = "upright, alpha over white, gray or RGB from 0 to framing.white (16-bit values / 257)"
        if self._get_exported_resize_options():
            return {"decode": decoding}
        return {"decode": decoding, "framing": to_plain_data(self.framing)}


def _is_image_source(value: Any) -> bool:
    return isinstance(value, str | os.PathLike | bytes | Image.Image | np.ndarray)
