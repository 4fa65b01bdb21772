"""Evaluate the unedited audio recipe against scikit-learn's support vector machine on log-mel spectrograms.

python benchmarks/recipes/audio.py DIRECTORY    with train/ and test/, each with a directory for each class
"""

import argparse
import time
from pathlib import Path

import numpy as np
from minidl_commands import evaluate_recipe
from sklearn.svm import SVC

from minidl.data.encoders.audio.spectrogram import compute_log_mel
from minidl.formats.audio import read_audio
from minidl.kernels.encoding import resize_signals

SAMPLE_RATE = 8000
MEL_BAND_COUNT = 32
FRAME_COUNT = 24
DYNAMIC_RANGE_DECIBELS = 60


def extract_features(directory: Path) -> tuple[list[np.ndarray], list[str]]:
    """Return each clip's flat spectrogram, relative to its peak and resampled in time, and each label."""
    paths = sorted(directory.glob("*/*"))
    features = []
    for path in paths:
        spectrogram = compute_log_mel(read_audio(str(path)), SAMPLE_RATE, MEL_BAND_COUNT, str(path))
        spectrogram = (spectrogram - spectrogram.max()).clip(-DYNAMIC_RANGE_DECIBELS)
        features.append(resize_signals(spectrogram[None], FRAME_COUNT, [True]).ravel())
    return features, [path.parent.name for path in paths]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    result = evaluate_recipe(directory)
    print(f"minidl {result.metrics['accuracy']:.1%} {result.cpu_seconds:5.1f} CPU s")
    start_seconds = time.process_time()
    classifier = SVC(C=10).fit(*extract_features(directory / "train"))
    accuracy = classifier.score(*extract_features(directory / "test"))
    print(f"SVM    {accuracy:.1%} {time.process_time() - start_seconds:5.1f} CPU s")


if __name__ == "__main__":
    main()
