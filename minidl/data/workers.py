"""Decodes many files on a thread pool, in order, with a progress bar."""

import contextlib
import contextvars
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from minidl import kernels
from minidl.errors import UserError
from minidl.utils.formatting import format_count
from minidl.utils.terminal import show_progress

_MAX_LISTED_ERRORS = 20
# Dispatching a task takes as long as decoding a small file, so each task of a long job takes several files.
_MAX_CHUNK_SIZE = 8
_MIN_CHUNK_COUNT = 256  # a shorter job may have large files, of which few fit in memory
_MAX_SMALL_FILE_BYTES = 2**16
_SAMPLED_FILE_COUNT = 16


class UnreadableFilesError(UserError):
    """Lists `errors`, one for each file, and then `advice`."""

    def __init__(self, errors: Sequence[str], advice: str) -> None:
        lines = list(errors[:_MAX_LISTED_ERRORS])
        if len(errors) > _MAX_LISTED_ERRORS:
            lines.append(f"and {len(errors) - _MAX_LISTED_ERRORS:,} more")
        listing = "".join(f"\n  {line}" for line in lines)
        super().__init__(f"{format_count(len(errors), 'file')} cannot be used:{listing}\n{advice}")


def has_small_files(sources: Sequence[object]) -> bool:
    """Return whether a sample of `sources` are all paths of small files.

    NumPy decodes those in many short calls, around each of which threads would contend for the GIL: two
    threads took three times the CPU time of one, and longer.
    """
    try:
        return all(
            isinstance(source, str) and os.path.getsize(source) <= _MAX_SMALL_FILE_BYTES
            for source in sources[:: len(sources) // _SAMPLED_FILE_COUNT + 1]
        )
    except OSError:  # the decoder reports the cause
        return False


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    title: str,
    prefetch_count: int = 0,
    is_serial: bool = False,
) -> Iterator[Result | UserError]:
    """Yield `function(item)`, or the UserError that it raises, for each of `items` in order.

    `title` labels the progress bar. Two chunks for each thread wait in memory, or twice `prefetch_count`
    results if that is more. Diagnostics reach the caller's handler. With `is_serial`, the calling thread
    does all the work.
    """
    context = contextvars.copy_context()

    def process_chunk(chunk: tuple[Item, ...]) -> list[Result | UserError]:
        thread_context = context.copy()
        results: list[Result | UserError] = []
        for item in chunk:
            try:
                results.append(thread_context.run(function, item))
            except UserError as error:
                results.append(error)
        return results

    thread_count = kernels.get_settings().threads
    chunk_size = max(1, min(_MAX_CHUNK_SIZE, len(items) // _MIN_CHUNK_COUNT))
    buffer_size = 2 * max(thread_count, prefetch_count // chunk_size)
    chunks = itertools.batched(items, chunk_size, strict=False)
    with contextlib.ExitStack() as stack:
        result_chunks: Iterator[list[Result | UserError]] = map(process_chunk, chunks)
        if not is_serial and min(thread_count, len(items)) > 1:
            pool = stack.enter_context(ThreadPoolExecutor(thread_count))
            result_chunks = pool.map(process_chunk, chunks, buffersize=buffer_size)
        update_progress = stack.enter_context(show_progress(title, len(items), "files"))
        for index, results in enumerate(result_chunks):
            update_progress(index * chunk_size)
            yield from results


def inspect_sample[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], max_count: int
) -> list[Result]:
    """Return `function(item)` for up to `max_count` evenly spaced `items`. Raise only if all of them fail."""
    results = list(map_in_threads(function, items[:: len(items) // max_count + 1], "inspecting"))
    if successes := [result for result in results if not isinstance(result, UserError)]:
        return successes
    raise UnreadableFilesError(list(map(str, results)), "No usable file is left")


def map_or_raise[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    prefetch_count: int = 0,
    is_serial: bool = False,
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, for prediction, which may skip none.

    After the first UserError the remaining items are only tried, so that one error names all that fail.
    """
    errors = []
    for result in map_in_threads(function, items, "predicting", prefetch_count, is_serial):
        if isinstance(result, UserError):
            errors.append(str(result))
        elif not errors:
            yield result
    if errors:
        raise UnreadableFilesError(errors, "Fix or remove them: every input gets its own prediction")
