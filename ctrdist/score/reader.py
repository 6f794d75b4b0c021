"""What a predictor and a recommender have in common: raw rows become a bundle's encoded rows."""

import os
from collections.abc import Sequence

import pyarrow as pa
from torch import Tensor

from ctrdist import storage
from ctrdist.config.features import Field
from ctrdist.export.read import Bundle, open_bundle
from ctrdist.features.encoder import Values
from ctrdist.features.python_rows import PythonRows
from ctrdist.formats.parse import Raw
from ctrdist.score.drift import Drift
from ctrdist.side.filling import Filler, scoring_columns


def opened(bundle: str | os.PathLike[str] | Bundle, verify: bool) -> Bundle:
    return bundle if isinstance(bundle, Bundle) else open_bundle(storage.absolute(bundle), verify)


class BundleReader:
    def __init__(self, bundle: Bundle, fields: Sequence[Field] | None = None) -> None:
        """It reads these fields of a row, and by default all."""
        self.manifest = bundle.manifest
        self.job = bundle.manifest.job
        self.encoder = bundle.encoder if fields is None else bundle.encoder.only(list(fields))
        self._bundle = bundle
        self._python_rows = PythonRows(self.encoder)
        self.columns = scoring_columns(self.encoder, self.manifest.side)
        self.filler = Filler(self.encoder, bundle.side)
        self.drift = Drift(self.manifest.shares)
        """Counts the missing and unseen values in all rows that have been encoded."""

    def encode_raw(self, raw: Raw, drift: Drift) -> pa.Table:
        """Fills in `raw`'s gaps from the side tables and histories, and refuses any bad row."""
        self.filler.fill(raw)
        values = self.encoder.read(raw)
        raw.refuse_bad_rows()
        return self.encoded(raw, values, drift)

    def encoded(self, raw: Raw, values: Values, drift: Drift) -> pa.Table:
        """Encodes parsed rows, and counts their missing and unseen values in `drift`."""
        ids = self.encoder.ids(values)
        drift.count(self.encoder, raw, values, ids)
        return self.encoder.table(values, ids, len(raw.lines))

    def task_logits(self, encoded: pa.Table) -> Tensor:
        """[rows, tasks], as `JobMetrics` takes them."""
        raise NotImplementedError
