"""The `ids` encoder: one column of a table, such as users or items, as a token for an `embedding` layer."""

import functools
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from minidl.config import Count
from minidl.data.encoder import OnnxEncoder, register_encoder
from minidl.data.encoders.table import categories, onnx_export
from minidl.data.encoders.table.columns import Column, hash_category
from minidl.data.manifest import Manifest
from minidl.data.samples import Samples
from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.layers import TensorSpec
from minidl.utils.names import format_names


@register_encoder("ids")
class IdsEncoder(OnnxEncoder):
    """Encodes id hashes (N, 1) as tokens. Token 0 stands for every rare, missing or unseen id."""

    file_type: ClassVar[None] = None

    min_count: Count = 2
    """The number of training rows from which an id has a token of its own. The rarer ids train token 0."""
    schema: Column | None = None
    """The rules for spellings, and in `categories` the ids of the tokens from 1 on."""

    def validate(self) -> None:
        self._key_by_code: dict[float, str] = {}  # the id of each hash that the source has read

    @property
    def tensor_spec(self) -> TensorSpec:
        return TensorSpec((1,), np.dtype(np.int32), 1 + len(self._get_schema().categories))

    def _get_schema(self) -> Column:
        return self.schema or Column(name=self.column, kind="category")

    def _read_keys(self, cells: list[str]) -> tuple[np.ndarray, list[str]]:
        """Return the hash (N, 1) of each of `cells`, and the ids. The first call infers spellings."""
        text_counts = Counter(cells)
        labels = list(map(categories.normalize_label, text_counts))
        is_new = self.schema is None
        schema = self.schema = self._get_schema()
        if is_new:
            label_counts = Counter(dict(zip(labels, text_counts.values(), strict=True)))
            schema.infer_spelling_rules(categories.LabeledCells(np.arange(0), labels, label_counts), True)
        key_by_text = dict(zip(text_counts, schema.make_keys(labels, ()), strict=True))
        if is_new:
            schema.spellings = {text: key for text, key in key_by_text.items() if text != key}
        code_by_text = {text: hash_category(key) for text, key in key_by_text.items()}
        return np.array([code_by_text[cell] for cell in cells])[:, None], list(key_by_text.values())

    def decode_cells(self, cells: list[str], origin: Path) -> Samples:
        codes, keys = self._read_keys(cells)
        self._key_by_code |= {hash_category(key): key for key in keys if key}
        return Samples(codes, subjects={self.column: np.unique(codes[:, 0], return_inverse=True)[1]})

    def read_new_cells(self, cells: list[str], options: Mapping[str, Any]) -> Manifest:
        codes, keys = self._read_keys(cells)
        if unseen_keys := sorted(set(keys).difference([""], self._get_schema().categories)):
            message = (
                f"the model has no embedding for {format_names(unseen_keys, 3)} in the column "
                f"{self.column!r}; used that of the rare ids"
            )
            report_warning("category-unseen", message)
        return Manifest.from_arrays(self.name, cells, [codes])

    def read_new(self, given: Any, options: Mapping[str, Any]) -> Manifest:
        raise UserError(f"this model takes a table with the column {self.column!r}")

    def fit(self, raw: np.ndarray, rows: np.ndarray, options: Mapping[str, Any]) -> None:
        codes, counts = np.unique(raw[rows], return_counts=True)
        kept_codes = codes[(counts >= self.min_count) & ~np.isnan(codes)]
        self._get_schema().categories = sorted(self._key_by_code[code] for code in kept_codes.tolist())
        self.shape = (1,)
        self.__dict__.pop("_token_by_code", None)

    @functools.cached_property
    def _token_by_code(self) -> dict[float, int]:
        return {hash_category(key): token for token, key in enumerate(self._get_schema().categories, 1)}

    def encode(self, raw: np.ndarray, augmentation: np.ndarray | None = None) -> np.ndarray:
        token_by_code = self._token_by_code
        return np.array([token_by_code.get(code, 0) for code in raw[:, 0].tolist()], np.int32)[:, None]

    def describe(self) -> str:
        return f"one of {self.tensor_spec.vocabulary:,} tokens"

    def get_onnx_inputs(self, name: str) -> dict[str, TensorSpec]:
        return onnx_export.describe_inputs([self._get_schema()])

    def export_onnx(self, graph: Any, *inputs: str) -> str:
        cells = graph.op("Unsqueeze", inputs[0], [1])
        indices = onnx_export.add_category_indices(graph, self._get_schema(), cells, [])
        return graph.add_cast(graph.op("Max", graph.op("Add", indices, 1), 0), np.int32)

    def generate_onnx_samples(
        self, rng: np.random.Generator, count: int
    ) -> tuple[list[np.ndarray], np.ndarray]:
        cells, codes = onnx_export.generate_cells(self._get_schema(), rng, count, [])
        return [cells], self.encode(codes[:, None])
