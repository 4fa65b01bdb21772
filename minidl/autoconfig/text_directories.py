"""Profiles text files in one directory for each class."""

import os

from minidl.autoconfig.class_directories import profile_class_directories
from minidl.autoconfig.profile import ColumnProfile, DatasetProfile
from minidl.autoconfig.text import MAX_TOKEN_COUNT, profile_texts, subsample_texts
from minidl.data.listing import ClassListing
from minidl.data.source import InitOptions
from minidl.data.sources.text_directories import TextDirectorySource
from minidl.data.workers import UnreadableFilesError, map_in_threads


def profile_dataset(source: TextDirectorySource, init_options: InitOptions) -> DatasetProfile:
    """Return the profile of a text classifier for the files of `source`."""

    def profile_files(listing: ClassListing) -> ColumnProfile:
        paths = subsample_texts(listing.paths)
        if len(paths) < len(listing.paths):
            paths.append(max(filter(os.path.isfile, listing.paths), key=os.path.getsize, default=paths[0]))
        results = list(map_in_threads(lambda path: source.read_text(path, MAX_TOKEN_COUNT), paths, "reading"))
        texts = [result for result in results if isinstance(result, str)]
        if not texts:
            raise UnreadableFilesError(list(map(str, results)), "No readable file is left")
        return profile_texts(texts, max(texts, key=len), len(listing.paths), init_options)

    return profile_class_directories(source, init_options, "text", profile_files)
