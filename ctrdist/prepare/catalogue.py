"""The encoded catalogue in prepared data, from which retrieval's batches take their items."""

import functools

import pyarrow as pa
import pyarrow.parquet as pq

from ctrdist import storage
from ctrdist.features.encoder import Encoder
from ctrdist.prepare.folder import PreparedFolder
from ctrdist.prepare.shards import write_shard
from ctrdist.side.catalogue import Catalogue, encoded_catalogue
from ctrdist.side.files import SideFolder, table_of


def write_catalogue(folder: PreparedFolder, encoder: Encoder, as_before: bool = False) -> None:
    side = SideFolder(folder.side)
    *others, spec = side.specs(encoder.job)
    parts = (table_of(side.buffers(len(others), spec, i)) for i in range(len(spec.checksums)))
    write_shard(folder.catalogue(as_before), encoded_catalogue(encoder, spec, parts).encoded)
    read_catalogue.cache_clear()


@functools.lru_cache(maxsize=1)
def read_catalogue(uri: str) -> Catalogue:
    file = pq.ParquetFile(pa.BufferReader(storage.read(uri)), page_checksum_verification=True)
    return Catalogue(file.read(use_threads=False).combine_chunks())
