"""What a typed run's learnt vectors are saved under. It needs no torch."""

import pyarrow as pa
import pyarrow.compute as pc


def vector_names(node_set: str, ids: pa.Array) -> pa.Array:
    """The text SET/ID for each of a set's `ids`."""
    name, text = node_set.replace("%", "%25").replace("/", "%2F"), pa.large_string()
    return pc.binary_join_element_wise(pa.scalar(name, text), ids.cast(text), pa.scalar("/", text))
