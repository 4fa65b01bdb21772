"""The part of `init` that every source with one directory for each class shares."""

from collections.abc import Callable

import numpy as np

from minidl.autoconfig.profile import ColumnProfile, DatasetProfile
from minidl.data.file_source import ClassDirectorySource
from minidl.data.listing import ClassListing
from minidl.data.source import InitOptions
from minidl.diagnostics import report_info
from minidl.tasks import Targets, propose_task


def profile_class_directories(
    source: ClassDirectorySource,
    init_options: InitOptions,
    input_name: str,
    profile_files: Callable[[ClassListing], ColumnProfile],
) -> DatasetProfile:
    """Return the profile of a classifier whose one data layer is `input_name`.

    `profile_files` inspects the files of the training split. Its `options` and `data` both go to the source.
    """
    listings = source.list_splits()
    listing = listings.get("train") or next(iter(listings.values()))
    class_names = list(listing.paths_by_class)
    class_ids = np.array(listing.class_ids)
    targets = Targets(class_ids, class_names, title="the class directories")
    proposal = propose_task([targets], (), init_options.task or "classification")
    class_phrase = f" in {len(class_names):,} classes" if len(class_names) > 1 else ""
    report_info("dataset-summary", f"{len(class_ids):,} {source.file_type.plural}{class_phrase}.")
    init_options.is_only_input = True
    init_options.output_count = proposal.size
    profile = profile_files(listing)
    return DatasetProfile(
        sample_count=len(class_ids),
        inputs={input_name: profile.backbone},
        outputs={"output": proposal},
        data={**profile.options, **profile.data},
    )
