"""A bundle as an ONNX model: PyTorch exports the head, and the lookups are put before it.

The tables never enter memory: they are external data, copied shard by shard.
"""

import contextlib
import logging
import os
import warnings
from typing import Any

import numpy as np
import onnx
import pyarrow as pa
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from ctrdist import storage
from ctrdist.data.cells import places_in_row
from ctrdist.errors import JobError
from ctrdist.export.predictor import Predictor
from ctrdist.model.network import Network


def onnx_inputs(predictor: Predictor, rows: Any) -> dict[str, np.ndarray]:
    """What the model takes for these raw rows.

    `ids` and any `values` are [batch, lookups of one id], and `numbers` [batch, numbers]. Bag i has
    `ids{i}` and `values{i}`, both [batch, any length], padded with zeros.
    """
    encoded, layout = predictor.encode(rows).combine_chunks(), predictor.encoder.layout
    columns = {name: encoded[name].combine_chunks() for name in encoded.column_names}
    single, inputs = [], {}
    for i in range(len(layout.lookups)):
        ids, values = columns[f"id{i}"], columns.get(f"value{i}")
        if not pa.types.is_list(ids.type):
            single.append(i)
            continue
        owners = ids.value_parent_indices().to_numpy()
        places, shape = places_in_row(owners), (len(ids), np.diff(ids.offsets).max(initial=1))
        inputs[f"ids{i}"], inputs[f"values{i}"] = np.zeros(shape, np.int64), np.zeros(shape, "f")
        inputs[f"ids{i}"][owners, places] = ids.flatten()
        inputs[f"values{i}"][owners, places] = 1 if values is None else values.flatten()
    if single:
        inputs["ids"] = np.stack([columns[f"id{i}"] for i in single], 1).astype(np.int64)
    if any(f"value{i}" in columns for i in single):
        values = [columns.get(f"value{i}", np.ones(len(encoded), "f")) for i in single]
        inputs["values"] = np.stack(values, 1)
    if layout.numbers:
        inputs["numbers"] = np.stack([columns[f"x{j}"] for j in range(len(layout.numbers))], 1)
    return inputs


def write_onnx(predictor: Predictor, folder: str) -> None:
    os.makedirs(folder)
    model, lookups = _head(predictor), _Lookups(predictor, folder)
    graph, head_nodes = model.graph, list(model.graph.node)
    for field, items in ((graph.node, lookups.nodes + head_nodes), (graph.input, lookups.inputs)):
        del field[:]
        field.extend(items)
    graph.initializer.extend(lookups.constants)
    for node in graph.node:
        del node.metadata_props[:]  # stack traces, with the exporting machine's paths
    storage.write(f"{folder}/model.onnx", model.SerializeToString())


class _Scores(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        numbers = inputs.get("numbers", inputs["rows"][:, :0, 0])
        return self.network.scores(self.network(numbers, inputs["rows"], inputs.get("crosses")))


def _head(predictor: Predictor) -> onnx.ModelProto:
    layout = predictor.encoder.layout
    wide = sum(lookup.wide for lookup in layout.lookups)
    shapes = {
        "rows": (len(layout.lookups) - wide, predictor.network.width),
        "crosses": (wide, 1),
        "numbers": (len(layout.numbers),),
    }
    example = {name: torch.zeros(3, *shape) for name, shape in shapes.items() if shape[0]}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
            program = torch.onnx.export(
                _Scores(predictor.network).eval(),
                kwargs={"inputs": example},
                input_names=list(example),
                output_names=["score"],
                dynamic_shapes={"inputs": {name: {0: "batch"} for name in example}},
                opset_version=18,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise JobError(f"PyTorch can't turn this head into ONNX: {cause}") from None
    assert program
    return program.model_proto


class _Lookups:
    """The part of the graph that leads from the model's inputs to `rows` and `crosses`."""

    def __init__(self, predictor: Predictor, folder: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        layout, fields = predictor.encoder.layout, predictor.encoder.fields
        bags = {
            f.name for f in fields if f.feature.kind == "multi" and f.feature.pooling != "slots"
        }
        single = [i for i, lookup in enumerate(layout.lookups) if lookup.field not in bags]
        shapes: dict[str, int | str] = {
            "ids": len(single),
            "values": len(single) * any(layout.lookups[i].valued for i in single),
            "numbers": len(layout.numbers),
        }
        tables = {
            name: self._external(shards, folder, f"table-{number:03}")
            for number, (name, shards) in enumerate(predictor.shards.items())
        }
        pooled: dict[str, list[str]] = {"rows": [], "crosses": []}
        for i, lookup in enumerate(layout.lookups):
            ids, values = f"ids{i}", f"values{i}"
            if lookup.field in bags:
                shapes |= dict.fromkeys((ids, values), f"length{i}")
            else:
                place = self._constant(single.index(i))
                ids = self._node("Gather", "ids", place, axis=1)
                values = self._node("Gather", "values", place, axis=1) if lookup.valued else ""
            vectors = self._pooled(tables[lookup.table], ids, values)
            pooled["crosses" if lookup.wide else "rows"].append(vectors)
        self.nodes += [
            helper.make_node("Concat", v, [name], axis=1) for name, v in pooled.items() if v
        ]
        self.inputs = [
            helper.make_tensor_value_info(
                name, TensorProto.INT64 if "ids" in name else TensorProto.FLOAT, ["batch", size]
            )
            for name, size in shapes.items()
            if size
        ]

    def _pooled(self, table: dict[str, str], ids: str, values: str) -> str:
        """[batch, length] → [batch, 1, width]"""
        parts = {key: self._node("Gather", name, ids) for key, name in table.items()}
        vectors = self._node("Cast", parts["weights"], to=TensorProto.FLOAT)
        if "scale" in parts:
            vectors = self._node("Add", self._node("Mul", vectors, parts["scale"]), parts["offset"])
        if not values:
            return vectors
        vectors = self._node("Mul", vectors, self._node("Unsqueeze", values, self._constant(2)))
        return self._node("ReduceSum", vectors, self._constant(1))

    def _external(
        self, shards: list[dict[str, np.ndarray]], folder: str, stem: str
    ) -> dict[str, str]:
        for key, first in shards[0].items():
            with storage.writing(f"{folder}/{stem}.{key}") as file:
                file.writelines(shard[key].data for shard in shards)
            tensor = TensorProto(
                name=f"{stem}.{key}",
                data_type=helper.np_dtype_to_tensor_dtype(first.dtype),
                dims=[sum(len(shard[key]) for shard in shards), first.shape[1]],
                data_location=TensorProto.EXTERNAL,
            )
            tensor.external_data.add(key="location", value=tensor.name)
            self.constants.append(tensor)
        return {key: f"{stem}.{key}" for key in shards[0]}

    def _node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"lookup.{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def _constant(self, value: int) -> str:
        name = f"lookup.constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array([value], np.int64), name))
        return name
