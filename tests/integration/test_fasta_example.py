"""A custom data source is one file, and works in init, train, eval and predict."""

from pathlib import Path

import numpy as np
from support.cli_runner import run_subprocess

PLUGIN = Path(__file__).parents[2] / "examples/fasta.py"
BASE_PROBABILITIES = {"hot": [0.1, 0.4, 0.4, 0.1], "cold": [0.4, 0.1, 0.1, 0.4]}


def write_fasta(path, count, rng):
    records = []
    for number in range(count):
        label = ["hot", "cold"][number % 2]
        sequence = "".join(rng.choice(list("ACGT"), 200, p=BASE_PROBABILITIES[label]))
        records.append(f">gene{number} {label}\n{sequence}\n")
    path.write_text("".join(records))


def test_fasta_source_works_in_every_command(tmp_path):
    rng = np.random.default_rng(0)
    write_fasta(tmp_path / "genes.fasta", 120, rng)
    write_fasta(tmp_path / "new.fasta", 2, rng)
    for command in (
        "init genes.fasta --out net.yaml",
        "train net.yaml --out run train.epochs=5",
        "eval run new.fasta",
        "predict run new.fasta",
    ):
        result = run_subprocess(*command.split(), "--plugin", PLUGIN, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    rows = [line.split(",")[:2] for line in result.stdout.splitlines()[1:]]
    assert rows == [["gene0 hot", "hot"], ["gene1 cold", "cold"]]
