"""Published models: downloading their files, recognizing their architectures and converting their tensors."""

from minidl.hub.catalog import Backbone, FeatureLevel, get_download_size, get_patch_size, load_backbone
from minidl.hub.download import HubUnavailableError

__all__ = [
    "Backbone",
    "FeatureLevel",
    "HubUnavailableError",
    "get_download_size",
    "get_patch_size",
    "load_backbone",
]
