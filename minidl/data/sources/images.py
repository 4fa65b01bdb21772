"""Images in one directory for each class."""

from typing import Annotated, Any, Literal

from minidl.config import Limits
from minidl.data.encoders.images.encoder import ImageEncoder
from minidl.data.file_source import ClassDirectorySource
from minidl.data.source import InitOptions, register_data_source
from minidl.formats.image import IMAGE_FILES


@register_data_source("folders")
class ImageDirectorySource(ClassDirectorySource):
    """JPEG, PNG, TIFF, BMP, WebP and AVIF images of any size, in one directory for each class."""

    file_type = IMAGE_FILES
    encoder_class = ImageEncoder

    resize: Literal["pad", "stretch", "crop"] | None = None
    """Letterbox an image to the input size (the default), stretch it, or crop its center."""
    crop_fraction: Annotated[float, Limits(gt=0, le=1)] = 1.0
    """The fraction of the shorter side that a center crop keeps. Below 1, it makes `crop` the default."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    """The resampling filter. Both are antialiased."""
    pages: Literal["slices", "channels"] = "slices"
    """What the pages of a TIFF file are, where the file does not say."""

    @classmethod
    def recognises(cls, init_options: InitOptions) -> int:
        """Return 1 for any directory, so that an unknown layout gets this source's error."""
        cls.reject_single_file(init_options.path)
        return 1 if init_options.path.is_dir() else 0

    def get_encoder_options(self) -> dict[str, Any]:
        resize_options = {
            "resize": self.resize or ("crop" if self.crop_fraction < 1 else "pad"),
            "crop_fraction": self.crop_fraction,
            "interpolation": self.interpolation,
            "pages": self.pages,
        }
        return {"framing": resize_options}
