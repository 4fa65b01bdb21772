"""Lists the images of a segmentation data set with their masks, and infers how a tool has laid them out."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from minidl.data.listing import report_skipped_files
from minidl.data.sources.masks.annotation_files import find_annotations
from minidl.data.sources.masks.pairing import (
    MASK_WORDS,
    NamedFile,
    PairingScope,
    has_mask_word,
    list_unpaired_masks,
    pair_files,
    parse_directory,
    parse_paths,
    select_preferred_masks,
)
from minidl.data.sources.masks.values import is_plausible_mask
from minidl.diagnostics import report_info, report_warning
from minidl.errors import UserError
from minidl.formats.annotations import Annotation
from minidl.formats.directories import list_files, list_subdirectories, parse_split_name, split_words
from minidl.formats.image import IMAGE_FILES
from minidl.utils.formatting import format_count

MaskLayout = Literal["directories", "file_names", "extensions", "annotations", "sibling"]
"""What marks a file as a mask, in the order in which the layouts are tried."""

_INSPECTED_PAIR_COUNT = 5


class ImageMaskPair(NamedTuple):
    image_path: str
    mask_paths: tuple[str, ...]
    """The masks, which are merged, or the files that `annotation` was read from."""
    annotation: Annotation | None = None


@dataclass
class MaskListing:
    """A segmentation data set, and the options that list it again."""

    root: Path
    layout: MaskLayout
    pairing: PairingScope
    all_paths: list[str]
    splits: dict[str, list[ImageMaskPair]] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    """One for each image without a mask, and for each mask without an image."""
    other_known_paths: list[str] = field(default_factory=list)
    """The files that `errors` names, and those that list the splits."""

    @property
    def pairs(self) -> list[ImageMaskPair]:
        return [pair for pairs in self.splits.values() for pair in pairs]

    def report_diagnostics(self) -> None:
        """Report the files that are skipped, the masks that are merged, and images without a label file."""
        known_paths = list(self.other_known_paths)
        merged_paths, unlabeled_paths = [], []
        for pair in self.pairs:
            known_paths += [pair.image_path, *pair.mask_paths]
            if not pair.mask_paths:
                unlabeled_paths.append(pair.image_path)
            elif len(pair.mask_paths) > 1 and not pair.annotation:
                merged_paths.append(pair.image_path)
        report_skipped_files(self.root, self.all_paths, known_paths, IMAGE_FILES, "in no image-mask pair")
        if merged_paths:
            message = (
                f"merged the several masks of {format_count(len(merged_paths), 'image')}, such as this one"
            )
            report_info("masks-merged", message, merged_paths[0])
        if unlabeled_paths:
            message = f"{format_count(len(unlabeled_paths), 'image')} with no label file, such as this one"
            report_warning("images-unlabeled", f"{message}: treated as all background", unlabeled_paths[0])


class _Candidate(NamedTuple):
    """One way to divide a data set's files into images and masks."""

    images: list[NamedFile]
    masks: list[NamedFile]
    extra_paths: list[str]
    """The files outside the root that belong to the data set."""
    is_certain: bool
    """False if only a name suggests that the files are masks."""
    has_boxes: bool = False


def list_masks(
    root: Path,
    masks: Path | None = None,
    layout: MaskLayout | None = None,
    pairing: PairingScope | None = None,
) -> MaskListing | None:
    """Return the images under `root` with their masks, or None if none has any.

    `masks` is the directory of masks or annotations, or a COCO file. `layout` and `pairing` are followed if
    they are given; otherwise the first that pairs any files is used.
    """
    files = parse_paths(list_files(root), root)
    if not any(IMAGE_FILES.matches(file.path) for file in files):
        return None
    for layout_name in [layout] if layout else get_args(MaskLayout):
        for candidate in _iterate_candidates(root, masks, files, layout_name):
            listing = _pair_candidate(root, files, candidate, layout_name, pairing)
            if listing and (layout or candidate.is_certain or _is_plausible(listing)):
                return listing
    return None


def list_annotations(
    root: Path, annotations: Path | None = None, pairing: PairingScope | None = None
) -> MaskListing | None:
    """Like `list_masks`, for annotations alone, including those that have only bounding boxes."""
    files = parse_paths(list_files(root), root)
    images = [file for file in files if IMAGE_FILES.matches(file.path)]
    images = [image for image in images if image.directory.role != "mask"] or images
    if not images:
        return None
    for path in [annotations] if annotations else [root, *_list_sibling_label_directories(root)]:
        label_files = files if path == root else _parse_mask_path(path)
        extra_paths = [] if path.is_relative_to(root) else [file.path for file in label_files]
        if path != root and path.is_dir():  # YOLO names the classes beside labels/
            for directory in path.absolute().parents[:2]:
                label_files += parse_paths(list(map(str, directory.glob("data*.y*ml"))), directory)
        entries = find_annotations(label_files, images, with_boxes=True)
        candidate = _Candidate(images, entries, extra_paths, is_certain=True, has_boxes=True)
        if listing := _pair_candidate(root, files, candidate, "annotations", pairing):
            return listing
    return None


def _pair_candidate(
    root: Path,
    files: list[NamedFile],
    candidate: _Candidate,
    layout: MaskLayout,
    pairing: PairingScope | None,
) -> MaskListing | None:
    """Return the listing under `pairing`, or else under the first scope that pairs any files."""
    for scope in [pairing] if pairing else get_args(PairingScope):
        pairs = pair_files(candidate.images, candidate.masks, scope) if candidate.masks else {}
        if pairs:
            listing = MaskListing(root, layout, scope, [file.path for file in files] + candidate.extra_paths)
            _assign_splits(listing, candidate, pairs, files)
            return listing if listing.splits else None
    return None


def _parse_mask_path(masks: Path) -> list[NamedFile]:
    """Return the files under the directory `masks`, or that one file."""
    return (
        parse_paths(list_files(masks), masks) if masks.is_dir() else parse_paths([str(masks)], masks.parent)
    )


def _is_mask_format(file: NamedFile) -> bool:
    return IMAGE_FILES.matches(file.path) or file.path.lower().endswith(".gif")


def _iterate_candidates(
    root: Path, masks: Path | None, files: list[NamedFile], layout: MaskLayout
) -> Iterator[_Candidate]:
    """Yield each way to divide `files` into images and masks in `layout`. `masks` is any given path."""
    images = [file for file in files if IMAGE_FILES.matches(file.path)]
    if masks and masks != root:
        if layout in ("directories", "annotations"):
            yield _divide_by_path(root, masks, images, is_annotated=layout == "annotations")
    elif layout == "annotations":
        yield _Candidate(images, find_annotations(files, images, with_boxes=False), [], is_certain=True)
    elif layout == "sibling":
        for directory in _list_sibling_mask_directories(root):
            yield _divide_by_path(root, directory, images, is_annotated=False)
    else:
        mask_files = _select_mask_files(list(filter(_is_mask_format, files)), layout)
        mask_paths = {file.path for file in mask_files}
        images = [image for image in images if image.path not in mask_paths]
        if masks:  # stored splits were drawn in this order
            images.sort()
        yield _Candidate(images, select_preferred_masks(mask_files), [], is_certain=False)


def _select_mask_files(files: list[NamedFile], layout: MaskLayout) -> list[NamedFile]:
    """Return the masks among `files`: by directory, by file name, or as a PNG beside another format."""
    if layout == "directories":
        return [file for file in files if file.directory.role == "mask"]
    if layout == "file_names":
        return [file for file in files if has_mask_word(file.stem)]
    png_files = [file for file in files if file.path.lower().endswith(".png")]
    other_stems = {os.path.splitext(file.path)[0] for file in files if not file.path.lower().endswith(".png")}
    return [file for file in png_files if os.path.splitext(file.path)[0] in other_stems]


def _list_sibling_mask_directories(root: Path) -> list[Path]:
    """Return directories such as masks/ beside a `root` such as images/, in order of preference."""
    if parse_directory(root.name).role != "image":
        return []
    siblings = [path for path in list_subdirectories(root.parent) if path.name.lower() in MASK_WORDS]
    return sorted(siblings, key=lambda path: MASK_WORDS.index(path.name.lower()))


def _list_sibling_label_directories(root: Path) -> list[Path]:
    """Return directories such as labels/ beside a `root` of images/, and labels/val/ beside images/val/."""
    nested = [directory / root.name for directory in _list_sibling_mask_directories(root.parent)]
    return _list_sibling_mask_directories(root) + list(filter(Path.is_dir, nested))


def _divide_by_path(root: Path, masks: Path, images: list[NamedFile], is_annotated: bool) -> _Candidate:
    """Take the masks or annotations from `masks`, a directory or a file inside or outside `root`."""
    images = [image for image in images if not image.path.startswith(os.path.join(masks, ""))]
    images = [image for image in images if image.directory.role != "mask"] or images
    files = _parse_mask_path(masks)
    if is_annotated:
        mask_files = find_annotations(files, images, with_boxes=False)
    else:
        mask_files = select_preferred_masks(list(filter(_is_mask_format, files)))
    extra_paths = [] if masks.is_relative_to(root) else [file.path for file in files]
    return _Candidate(images, mask_files, extra_paths, is_certain=True)


def _is_plausible(listing: MaskListing) -> bool:
    """Check the pixels, since "mask" is also a class of faces, and x.png may be a copy of x.jpg."""
    pairs = listing.pairs
    pairs = pairs[:: len(pairs) // _INSPECTED_PAIR_COUNT + 1]
    (image,) = parse_paths([pairs[0].image_path], listing.root)
    image_directory = listing.root / image.directory.prefix
    if image.directory.role == "image" and not Path(pairs[0].mask_paths[0]).is_relative_to(image_directory):
        return True
    return all(is_plausible_mask(pair.mask_paths[0], pair.image_path) for pair in pairs)


def _read_voc_splits(files: list[NamedFile], listing: MaskListing, has_boxes: bool) -> dict[str, str]:
    """Return the split of each stem that Pascal VOC's ImageSets/Segmentation lists, or for boxes Main."""
    directory = os.path.join("ImageSets", "Main" if has_boxes else "Segmentation")
    splits_by_stem: dict[str, str] = {}
    for file in files:
        if not os.path.dirname(file.path).endswith(directory):
            continue
        listing.other_known_paths.append(file.path)
        split = parse_split_name(file.stem)
        is_union = has_boxes and file.stem == "trainval"
        if is_union or (split and len(split_words(file.stem)) == 1):
            for stem in map(str.strip, Path(file.path).read_text("utf-8-sig", "replace").splitlines()):
                splits_by_stem[stem] = split or splits_by_stem.get(stem, "train")
    return splits_by_stem


def _find_image_splits(
    images: list[NamedFile], pairs: dict[str, list[NamedFile]], voc_splits: dict[str, str]
) -> tuple[dict[str, str | None], set[str | None]]:
    """Return the split of each image by its path, and the splits that have masks."""
    splits = {}
    for image in images:
        mask_split = pairs[image.path][0].directory.split if image.path in pairs else None
        splits[image.path] = voc_splits.get(image.stem) or image.directory.split or mask_split
    labeled_splits = {splits[path] for path in pairs}
    if voc_splits or None not in labeled_splits:
        return splits, labeled_splits - {None}
    if "train" in labeled_splits:
        path = next(path for path in pairs if splits[path] is None)
        raise UserError(f"{path} is beside a train directory, but in no train, val or test directory itself")
    return dict.fromkeys(splits, "train"), {"train"}


def _assign_splits(
    listing: MaskListing, candidate: _Candidate, pairs: dict[str, list[NamedFile]], files: list[NamedFile]
) -> None:
    """Fill in the splits and errors of `listing`. A whole directory or split without masks is no error."""
    voc_splits = _read_voc_splits(files, listing, candidate.has_boxes)
    splits, labeled_splits = _find_image_splits(candidate.images, pairs, voc_splits)
    labeled_prefixes = {image.directory.prefix for image in candidate.images if image.path in pairs}
    for mask in list_unpaired_masks(candidate.masks, pairs):
        subject = f"the annotation of {mask.annotation.image_name}" if mask.annotation else "this mask"
        listing.errors.append(f"{mask.path}: no image for {subject}, or several files of one name")
        listing.other_known_paths.append(mask.path)
    first_annotation = candidate.masks[0].annotation
    for image in candidate.images:
        split = splits[image.path]
        if split and image.path in pairs:
            listing.splits.setdefault(split, []).append(_make_pair(image, pairs[image.path]))
        elif (
            not split
            or split not in {"train", *labeled_splits}
            or image.directory.prefix not in labeled_prefixes
        ):
            continue
        elif first_annotation and first_annotation.format in ("YOLO", "VOC"):  # no file if no object
            empty_annotation = first_annotation._replace(regions=[], image_size=(None, None))
            listing.splits.setdefault(split, []).append(ImageMaskPair(image.path, (), empty_annotation))
        else:
            noun = "annotation" if candidate.has_boxes else "mask"
            listing.errors.append(f"{image.path}: no {noun} of this name, or several files of one name")
            listing.other_known_paths.append(image.path)


def _make_pair(image: NamedFile, masks: list[NamedFile]) -> ImageMaskPair:
    paths = [mask.path for mask in masks]
    annotation = masks[0].annotation
    if annotation and annotation.names_path:
        paths.append(annotation.names_path)
    return ImageMaskPair(image.path, tuple(paths), annotation)
