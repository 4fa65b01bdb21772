"""A custom data source: DNA sequences in a FASTA file, with each sequence's class after its name.

minidl init genes.fasta --out net.yaml --plugin examples/fasta.py
minidl train net.yaml --out runs/genes --plugin examples/fasta.py
minidl predict runs/genes new.fasta --plugin examples/fasta.py
"""

import itertools
from pathlib import Path

import numpy as np

import minidl
from minidl.config import FilePath

TRIMERS = ["".join(bases) for bases in itertools.product("ACGT", repeat=3)]


def read_fasta(path):
    """Return each sequence's header, and the (sequences, 64) frequencies of the 3-mers."""
    headers = []
    frequencies = []
    for record in Path(path).read_text().split(">")[1:]:
        header, *lines = record.splitlines()
        sequence = "".join(lines).upper()
        headers.append(header)
        frequencies.append([sequence.count(trimer) / len(sequence) for trimer in TRIMERS])
    return headers, np.array(frequencies)


@minidl.register_data_source("fasta")
class FastaSource(minidl.ArraySource):
    """DNA sequences under headers such as `>gene17 virus`."""

    path: FilePath

    @classmethod
    def recognises(cls, init_options):  # for init; 3 means certain
        return 3 if init_options.path.suffix == ".fasta" else 0

    def read_ports(self, inputs, outputs):  # for init, train and eval
        headers, frequencies = read_fasta(self.path)
        classes = np.array([header.split()[-1] for header in headers])
        return {"train": minidl.Samples(frequencies, classes, headers.__getitem__)}

    def read_new(self, given, pipeline):  # for predict
        paths = given if isinstance(given, list) else [given]
        headers, frequencies = zip(*map(read_fasta, paths), strict=True)
        manifest = super().read_new(np.concatenate(frequencies), pipeline)
        manifest.names = list(itertools.chain.from_iterable(headers))
        return manifest
