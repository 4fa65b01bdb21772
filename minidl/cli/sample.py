"""`minidl sample`."""

import itertools
from pathlib import Path

from minidl.api import load
from minidl.inference.sampling import generate_text
from minidl.utils.terminal import escape_text


def run(run_path: Path, prompt: str, length: int, temperature: float, seed: int | None) -> None:
    continuation = generate_text(load(run_path), prompt, length, temperature, seed)
    for character in itertools.chain(prompt, continuation, "\n"):
        print(character if character == "\t" else escape_text(character), end="", flush=character == "\n")
