"""A bundle as an ONNX model, and encoded rows as that model's inputs.

The tables never enter memory. PyTorch exports the model with small stand-ins for them as inputs,
and those inputs are then replaced by external data, copied shard by shard.
"""

import contextlib
import logging
import os
import warnings
from typing import TYPE_CHECKING

import numpy as np
import onnx
import pyarrow as pa
import torch
from torch import Tensor, nn

from ctrdist import storage
from ctrdist.errors import JobError
from ctrdist.export.onnx_encoding import InputNames, write_encoding
from ctrdist.export.read import Bundle
from ctrdist.features.bags import places_in_row
from ctrdist.features.layout import Layout
from ctrdist.formats.frames import Rows
from ctrdist.model.network import Network
from ctrdist.model.pooling import LookupIds, Pooling

if TYPE_CHECKING:
    from ctrdist.score.predictor import Predictor


def onnx_inputs(predictor: "Predictor", rows: Rows) -> dict[str, np.ndarray]:
    """Encodes raw rows as the ONNX model's named inputs."""
    return model_inputs(predictor.encode(rows), predictor.encoder.layout)


def model_inputs(encoded: pa.Table, layout: Layout) -> dict[str, np.ndarray]:
    """`ids` and any `values` are [batch, single-id lookups], and `numbers` is [batch, numbers].

    If lookup i is a bag, `ids{i}` and `values{i}` are [batch, any length], padded with zeros.
    So are a sequence's, oldest first, where `values{i}` is 1 for each real id. `vector{k}` is
    [batch, length]. A `train_only` feature has no input.
    """
    columns = {name: encoded[name].combine_chunks() for name in encoded.column_names}
    names = InputNames(layout)
    inputs = {}
    single = [layout.lookup_columns[i] for i in names.single]
    if single:
        inputs["ids"] = np.stack([columns[lookup.ids] for lookup in single], 1).astype(np.int64)
    if any(lookup.values for lookup in single):
        ones = np.ones(len(encoded), np.float32)
        values = [columns[lookup.values] if lookup.values else ones for lookup in single]
        inputs["values"] = np.stack(values, 1)
    if layout.numbers:
        inputs["numbers"] = np.stack([columns[name] for name in layout.number_columns.values()], 1)
    for field, length in layout.vectors.items():
        floats = columns[layout.vector_columns[field]].flatten()
        inputs[names.vectors[field]] = np.array(floats).reshape(-1, length)
    for i, bag in names.bags.items():
        lookup = layout.lookup_columns[i]
        ids = columns[lookup.ids]
        inputs[bag.ids] = _padded(ids, ids.flatten(), np.int64)
        factors = columns[lookup.values].flatten() if lookup.values else 1
        inputs[bag.values] = _padded(ids, factors, np.float32)
    return inputs


def _padded(lists: pa.ListArray, items: pa.Array | int, dtype: type) -> np.ndarray:
    """[rows, longest list], with `items` in the places of those of `lists`, and zeros after."""
    rows = lists.value_parent_indices().to_numpy()
    matrix: np.ndarray = np.zeros((len(lists), np.diff(lists.offsets).max(initial=1)), dtype)
    matrix[rows, places_in_row(rows)] = items
    return matrix


def write_onnx(bundle: Bundle, folder: str) -> None:
    os.makedirs(folder)
    scorer = _Scorer(bundle).eval()
    parts = {
        name: [bundle.tables[table][shard][key] for shard in range(len(bundle.tables[table]))]
        for table, names in scorer.table_inputs.items()
        for key, name in names.items()
    }
    stand_ins = {name: torch.zeros_like(shards[0][:2]) for name, shards in parts.items()}
    model = _exported(scorer, _example_inputs(bundle.encoder.layout), stand_ins)
    graph = model.graph
    kept = [item for item in graph.input if item.name not in parts]
    del graph.input[:]
    graph.input.extend(kept)
    graph.initializer.extend(
        _write_external_data(folder, name, shards) for name, shards in parts.items()
    )
    for node in graph.node:
        del node.metadata_props[:]  # stack traces, with the exporting machine's paths
    storage.write(f"{folder}/model.onnx", model.SerializeToString())
    write_encoding(bundle.encoder, folder)


class _Scorer(nn.Module):
    """From the model's inputs and the tables to scores."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__()
        self.layout = bundle.encoder.layout
        assert isinstance(bundle.network, Network)
        self.network = bundle.network
        self.pooling = Pooling(self.layout)
        self.input_names = InputNames(self.layout)
        self.output_names = bundle.manifest.job.score_names
        self.table_inputs = {
            table: {key: f"table-{number:03}.{key}" for key in shards[0]}
            for number, (table, shards) in enumerate(bundle.tables.items())
            if any(lookup.table == table for lookup in self.layout.served.values())
        }

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        lookups = {
            i: LookupIds(inputs[bag.ids], inputs[bag.values])
            for i, bag in self.input_names.bags.items()
        }
        for position, i in enumerate(self.input_names.single):
            column = slice(position, position + 1)
            values = inputs["values"][:, column] if self.layout.lookups[i].valued else None
            lookups[i] = LookupIds(inputs["ids"][:, column], values)
        tables = {
            table: [{key: inputs[name] for key, name in names.items()}]
            for table, names in self.table_inputs.items()
        }
        dense = [inputs.get("numbers", lookups[min(lookups)].ids[:, :0].float())]
        dense += [inputs[name] for name in self.input_names.vectors.values()]
        logits = self.network(torch.cat(dense, 1), *self.pooling(tables, lookups))
        return self.network.scores(logits).unbind(1)


def _example_inputs(layout: Layout) -> dict[str, Tensor]:
    """Inputs for tracing: three rows, two ids per bag. PyTorch treats a size of 1 as static."""
    columns = {name: pa.array([0] * 3, pa.float32()) for name in layout.number_columns.values()}
    for field, length in layout.vectors.items():
        columns[layout.vector_columns[field]] = pa.array([[0] * length] * 3, pa.list_(pa.float32()))
    for lookup, names in zip(layout.lookups, layout.lookup_columns, strict=True):
        cells = [[0, 0] if lookup.is_bag else 0] * 3
        columns[names.ids] = pa.array(cells)
        if names.values:
            value_type = pa.list_(pa.float32()) if lookup.is_bag else pa.float32()
            columns[names.values] = pa.array(cells, value_type)
    return {name: torch.tensor(x) for name, x in model_inputs(pa.table(columns), layout).items()}


def _exported(
    scorer: _Scorer, inputs: dict[str, Tensor], tables: dict[str, Tensor]
) -> onnx.ModelProto:
    shapes: dict[str, dict[int, str] | None] = {name: {0: "batch"} for name in inputs}
    firsts = {i: history.lookups[0] for history in scorer.layout.histories for i in history.lookups}
    for i, bag in scorer.input_names.bags.items():
        shapes[bag.ids] = shapes[bag.values] = {0: "batch", 1: f"length{firsts.get(i, i)}"}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
            program = torch.onnx.export(
                scorer,
                kwargs={"inputs": inputs | tables},
                input_names=[*inputs, *tables],
                output_names=scorer.output_names,
                dynamic_shapes={"inputs": shapes | dict.fromkeys(tables)},
                opset_version=18,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise JobError(f"PyTorch can't turn this head into ONNX: {cause}") from None
    assert program
    return program.model_proto


def _write_external_data(folder: str, name: str, shards: list[Tensor]) -> onnx.TensorProto:
    with storage.writing(f"{folder}/{name}") as file:
        file.writelines(shard.numpy().data for shard in shards)
    tensor = onnx.TensorProto(
        name=name,
        data_type=onnx.helper.np_dtype_to_tensor_dtype(shards[0].numpy().dtype),
        dims=[sum(map(len, shards)), shards[0].shape[1]],
        data_location=onnx.TensorProto.EXTERNAL,
    )
    tensor.external_data.add(key="location", value=name)
    return tensor
