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
from ctrdist.export.onnx_encoding import write_encoding
from ctrdist.export.read import Bundle
from ctrdist.features.bags import places_in_row
from ctrdist.features.layout import Layout
from ctrdist.formats.frames import Rows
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
    inputs, single = {}, _single_lookups(layout)
    if single:
        inputs["ids"] = np.stack([columns[f"id{i}"] for i in single], 1).astype(np.int64)
    if any(layout.lookups[i].valued for i in single):
        values = [columns.get(f"value{i}", np.ones(len(encoded), "f")) for i in single]
        inputs["values"] = np.stack(values, 1)
    if layout.numbers:
        inputs["numbers"] = np.stack([columns[f"x{j}"] for j in range(len(layout.numbers))], 1)
    for k, length in enumerate(layout.vectors.values()):
        inputs[f"vector{k}"] = np.array(columns[f"vector{k}"].flatten()).reshape(-1, length)
    for i in sorted(layout.served.keys() - single):
        ids, given = columns[f"id{i}"], columns.get(f"value{i}")
        rows = ids.value_parent_indices().to_numpy()
        places, shape = places_in_row(rows), (len(ids), np.diff(ids.offsets).max(initial=1))
        inputs[f"ids{i}"], inputs[f"values{i}"] = np.zeros(shape, np.int64), np.zeros(shape, "f")
        inputs[f"ids{i}"][rows, places] = ids.flatten()
        inputs[f"values{i}"][rows, places] = 1 if given is None else given.flatten()
    return inputs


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
    graph, kept = model.graph, [item for item in model.graph.input if item.name not in parts]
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
        self.layout, self.network = bundle.encoder.layout, bundle.network
        self.pooling, self.names = Pooling(self.layout), bundle.manifest.job.score_names
        self.table_inputs = {
            table: {key: f"table-{number:03}.{key}" for key in shards[0]}
            for number, (table, shards) in enumerate(bundle.tables.items())
            if any(lookup.table == table for lookup in self.layout.served.values())
        }

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        lookups, single = {}, _single_lookups(self.layout)
        for i, lookup in self.layout.served.items():
            if lookup.is_bag:
                lookups[i] = LookupIds(inputs[f"ids{i}"], inputs[f"values{i}"])
            else:
                own = slice(single.index(i), single.index(i) + 1)
                values = inputs["values"][:, own] if lookup.valued else None
                lookups[i] = LookupIds(inputs["ids"][:, own], values)
        tables = {
            table: [{key: inputs[name] for key, name in names.items()}]
            for table, names in self.table_inputs.items()
        }
        dense = [inputs.get("numbers", lookups[min(lookups)].ids[:, :0].float())]
        dense += [inputs[f"vector{k}"] for k in range(len(self.layout.vectors))]
        logits = self.network(torch.cat(dense, 1), *self.pooling(tables, lookups))
        return self.network.scores(logits).unbind(1)


def _single_lookups(layout: Layout) -> list[int]:
    return [i for i, lookup in layout.served.items() if not lookup.is_bag]


def _example_inputs(layout: Layout) -> dict[str, Tensor]:
    """Inputs for tracing: three rows, two ids per bag. PyTorch treats a size of 1 as static."""
    columns = {f"x{j}": np.zeros(3, "f") for j in range(len(layout.numbers))}
    for k, length in enumerate(layout.vectors.values()):
        columns[f"vector{k}"] = pa.array([[0] * length] * 3, pa.list_(pa.float32()))
    for i, lookup in enumerate(layout.lookups):
        columns[f"id{i}"] = pa.array([[0, 0] if lookup.is_bag else 0] * 3)
    return {name: torch.tensor(x) for name, x in model_inputs(pa.table(columns), layout).items()}


def _exported(
    scorer: _Scorer, inputs: dict[str, Tensor], tables: dict[str, Tensor]
) -> onnx.ModelProto:
    shapes: dict[str, dict[int, str] | None] = {name: {0: "batch"} for name in inputs}
    firsts = {i: history.lookups[0] for history in scorer.layout.histories for i in history.lookups}
    for i, lookup in scorer.layout.served.items():
        if lookup.is_bag:
            shapes[f"ids{i}"] = shapes[f"values{i}"] = {0: "batch", 1: f"length{firsts.get(i, i)}"}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(None):
            program = torch.onnx.export(
                scorer,
                kwargs={"inputs": inputs | tables},
                input_names=[*inputs, *tables],
                output_names=scorer.names,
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
