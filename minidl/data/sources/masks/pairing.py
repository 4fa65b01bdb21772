"""Pairs images with masks by the names of their files and directories."""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Literal, NamedTuple

from minidl.formats.annotations import Annotation
from minidl.formats.directories import parse_split_name, split_words
from minidl.utils.names import normalize_text

PairingScope = Literal["path", "split", "name"]
"""What an image and its mask share besides their name: subdirectories and split, the split, or nothing."""

# In order of preference, where several directories hold masks.
MASK_WORDS = (
    *("masks", "mask", "labels", "label", "annotations", "annotation", "annot", "ann"),
    *("gt", "groundtruth", "truth", "segmentation", "segmentations", "segs", "seg"),
)
_IMAGE_WORDS = {"images", "image", "imgs", "img", "pictures", "photos", "frames", "sat"}
# These mark a second rendering of the masks, such as Pascal VOC's SegmentationObject.
_SECONDARY_WORDS = {"object", "objects", "instance", "instances", "color", "colour", "visualization", "vis"}
_ROLE_WORDS = {*MASK_WORDS, *_IMAGE_WORDS, *_SECONDARY_WORDS}
_LAST_SEGMENT = re.compile(r"[\W_][^\W_]+$")
_TRAILING_NUMBER = re.compile(r"[\W_]*(?<!\d)\d+\)?$")


class DirectoryInfo(NamedTuple):
    """What the path of a directory, relative to the data set's root, says about its files."""

    split: str | None
    role: Literal["image", "mask"] | None
    """According to the deepest name that has such a word."""
    prefix: str
    """The path down to the last name that gave the split or the role."""
    other_names: tuple[str, ...]
    """The names that give neither, such as a patient's."""


class NamedFile(NamedTuple):
    """An image, a mask, or one image's entry in an annotation file."""

    path: str
    directory: DirectoryInfo
    stem: str
    annotation: Annotation | None = None


@functools.lru_cache(2**12)
def parse_directory(relative_path: str) -> DirectoryInfo:
    """Return the split and the role that the names in `relative_path` give."""
    names = [name for name in relative_path.split(os.sep) if name]
    split = None
    role = None
    prefix_depth = 0
    other_names = []
    for depth, name in enumerate(names, start=1):
        name_split = parse_split_name(name)
        name_role = _parse_role(name)
        if name_role or (name_split and not split):
            split = split or name_split
            role = name_role or role
            prefix_depth = depth
        if not name_split:
            other_names.append(_strip_role_words(name) if name_role else name)
    return DirectoryInfo(split, role, os.sep.join(names[:prefix_depth]), tuple(filter(None, other_names)))


def _parse_role(name: str) -> Literal["image", "mask"] | None:
    if has_mask_word(name):
        return "mask"
    return "image" if _IMAGE_WORDS.intersection(split_words(name)) else None


def _strip_role_words(name: str) -> str:
    return " ".join(word for word in split_words(name) if word not in _ROLE_WORDS)


def has_mask_word(name: str) -> bool:
    """Return whether one of the words of `name` is among `MASK_WORDS`."""
    lower_name = name.lower()
    has_substring = any(word in lower_name for word in MASK_WORDS)  # much faster than splitting
    return has_substring and any(word in MASK_WORDS for word in split_words(name))


def parse_paths(paths: list[str], root: Path) -> list[NamedFile]:
    """Return each of `paths`, which are under `root`, with its parsed directory and its stem."""
    prefix_length = len(os.path.join(root, ""))
    files = []
    for path in paths:
        directory, stem = os.path.split(os.path.splitext(path)[0][prefix_length:])
        files.append(NamedFile(path, parse_directory(directory), stem))
    return files


def select_preferred_masks(masks: list[NamedFile]) -> list[NamedFile]:
    """Return the masks in each split's preferred directory, since tools export several renderings."""
    ranks = {}
    best_ranks: dict[str | None, tuple[bool, int]] = {}
    for directory in {mask.directory for mask in masks if mask.directory.role == "mask"}:
        words = split_words(os.path.basename(directory.prefix))
        word_ranks = [MASK_WORDS.index(word) for word in words if word in MASK_WORDS]
        rank = bool(_SECONDARY_WORDS.intersection(words)), min(word_ranks, default=len(MASK_WORDS))
        ranks[directory] = rank
        best_ranks[directory.split] = min(rank, best_ranks.get(directory.split, rank))
    rejected = {directory for directory, rank in ranks.items() if rank != best_ranks[directory.split]}
    return [mask for mask in masks if mask.directory not in rejected]


def pair_files(
    images: list[NamedFile], masks: list[NamedFile], scope: PairingScope
) -> dict[str, list[NamedFile]]:
    """Return the masks of each image that has any, by the image's path.

    Stems are compared as they are, then without words such as "mask", and then without an ending that all
    have. A mask that is left over may be one of several, numbered or in the image's own directory.
    """
    image_ending = _find_common_ending(images)
    mask_ending = _find_common_ending(masks)
    stem_keys: list[tuple[Callable[[str], str], Callable[[str], str]]] = [
        (_fold_stem, _fold_stem),
        (_reduce_stem, _reduce_stem),
        (lambda stem: stem.removesuffix(image_ending), lambda stem: stem.removesuffix(mask_ending)),
    ]
    pairs: dict[str, list[NamedFile]] = {}
    for make_image_key, make_mask_key in stem_keys:
        images_by_key = _index_files(
            [image for image in images if image.path not in pairs], scope, make_image_key
        )
        for key, candidates in _index_files(list_unpaired_masks(masks, pairs), scope, make_mask_key).items():
            if len(candidates) == len(images_by_key.get(key, ())) == 1:
                pairs[images_by_key[key][0].path] = candidates
    _add_numbered_masks(images, list_unpaired_masks(masks, pairs), scope, pairs)
    if not pairs and scope == "path":
        return _pair_by_directory(images, masks)
    return pairs


def list_unpaired_masks(masks: list[NamedFile], pairs: dict[str, list[NamedFile]]) -> list[NamedFile]:
    """Return those of `masks` that are not among the values of `pairs`."""
    paired_ids = {id(mask) for image_masks in pairs.values() for mask in image_masks}
    return [mask for mask in masks if id(mask) not in paired_ids]


def _fold_stem(stem: str) -> str:
    return normalize_text(stem).casefold()


def _reduce_stem(stem: str) -> str:
    return _strip_role_words(normalize_text(stem))


def _find_common_ending(files: list[NamedFile]) -> str:
    """Return the last segment of the stems, such as "_L" or "_manual1", if all have the same one."""
    match = _LAST_SEGMENT.search(files[0].stem) if files else None
    return match[0] if match and all(file.stem.endswith(match[0]) for file in files) else ""


def _make_scope_key(directory: DirectoryInfo, scope: PairingScope) -> Hashable:
    if scope == "path":
        return directory.split, directory.other_names
    return directory.split if scope == "split" else None


def _index_files(
    files: list[NamedFile], scope: PairingScope, make_stem_key: Callable[[str], str]
) -> dict[Hashable, list[NamedFile]]:
    files_by_key = defaultdict(list)
    for file in files:
        files_by_key[_make_scope_key(file.directory, scope), make_stem_key(file.stem)].append(file)
    return dict(files_by_key)


def _add_numbered_masks(
    images: list[NamedFile], masks: list[NamedFile], scope: PairingScope, pairs: dict[str, list[NamedFile]]
) -> None:
    """Add masks such as a_mask_1 and a_2 to the image a in `pairs`.

    Beside a mask that is named a, a_2 is more likely the mask of a missing image, and is left unpaired.
    """
    images_by_key = _index_files(images, scope, _reduce_stem) if masks else {}
    exactly_paired_paths = set(pairs)
    for mask in masks:
        stem = _TRAILING_NUMBER.sub("", mask.stem)
        candidates = images_by_key.get((_make_scope_key(mask.directory, scope), _reduce_stem(stem)), [])
        if mask.annotation or stem == mask.stem or len(candidates) != 1:
            continue
        follows_mask_word = any(word in MASK_WORDS for word in split_words(stem)[-1:])
        if follows_mask_word or candidates[0].path not in exactly_paired_paths:
            pairs.setdefault(candidates[0].path, []).append(mask)


def _pair_by_directory(images: list[NamedFile], masks: list[NamedFile]) -> dict[str, list[NamedFile]]:
    """Pair the only image in case1/images/ with every file in case1/masks/, each of which is one object.

    Names that recur, such as liver.png and tumor.png, are classes, which merging would lose. None is paired.
    """
    name_counts = Counter(mask.stem for mask in masks if not _TRAILING_NUMBER.search(mask.stem))
    if any(count > 1 for count in name_counts.values()):
        return {}
    images_by_directory = _index_files(images, "path", lambda stem: "")
    pairs = {}
    for key, directory_masks in _index_files(masks, "path", lambda stem: "").items():
        candidates = images_by_directory.get(key, [])
        first_mask = directory_masks[0]
        is_case_directory = first_mask.directory.other_names and first_mask.directory.role == "mask"
        if len(candidates) == 1 and is_case_directory and not first_mask.annotation:
            pairs[candidates[0].path] = directory_masks
    return pairs
