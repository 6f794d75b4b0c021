"""The ways from a cell to the model's inputs: a whole column, the fast path and the ONNX recipe."""

import runpy
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctrdist.config.load import check_job
from ctrdist.export.onnx import model_inputs
from ctrdist.export.onnx_encoding import write_encoding
from ctrdist.features.encoder import Encoder
from ctrdist.formats.files import Chunk
from ctrdist.formats.parse import parse

RECIPE = runpy.run_path(Path(__file__).parents[2] / "docs/onnx_scorer.py")


def encoder_for(features, fitted=None, **sections):
    tree = {"run_dir": "/run", "data": {"train": "/rows"}, "features": features} | sections
    return Encoder(check_job(tree, "the job"), fitted or {})


def recipe_of(encoder, folder):
    write_encoding(encoder, str(folder))
    return RECIPE["Encoding"](folder)


def encoded_rows(encoder, columns):
    """Encodes whole columns. Gives each row as a table, or None if it is refused."""
    raw = parse(Chunk("rows", pa.table(columns)), encoder.columns, "")
    table = encoder.encode(raw)
    return [table.take([row]) if good else None for row, good in enumerate(raw.good)]


def assert_recipe_agrees(encoder, recipe, rows):
    """`rows` are dicts of text."""
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    for row, encoded in zip(rows, encoded_rows(encoder, columns), strict=True):
        try:
            inputs = recipe.inputs(row)
        except ValueError:
            inputs = None
        assert (inputs is None) == (encoded is None), row
        if encoded is not None:
            for name, expected in model_inputs(encoded, encoder.layout).items():
                assert np.array_equal(inputs[name], expected), (row, name)
