"""The oldest ExecuTorch runtime that runs a file."""

from collections.abc import Iterator, Sequence

from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader
from executorch.exir import schema
from executorch.version import __version__

from multientry.lowering.upstream.flatbuffer import Table

OLDEST = "1.5.1"
NEWEST = "1.6.0"
# What the newest runtime has and the oldest lacks.
NEW_KERNELS = {
    "aten::_upsample_bicubic2d_aa.out",
    "aten::bucketize.Scalar_out",
    "aten::bucketize.Tensor_out",
    "aten::cummin.out",
}
# XNNPACK's schema numbers its kinds of node in the order of their arrival. The next is ApproxGelu.
_OLD_XNNPACK_NODES = 47


def oldest_runtime(methods: Sequence[schema.ExecutionPlan], blobs: Sequence[bytes]) -> str:
    """`blobs` holds the data of all the methods' delegates."""
    kernels = {f"{op.name}.{op.overload}" for method in methods for op in method.operators}
    backends = {delegate.id for method in methods for delegate in method.delegates}
    if backends - {"XnnpackBackend"}:
        # We cannot read another delegate's data, so only the release that wrote it is certain.
        return __version__.partition("+")[0]
    has_new_node = any(kind > _OLD_XNNPACK_NODES for blob in blobs for kind in _node_kinds(blob))
    return NEWEST if has_new_node or kernels & NEW_KERNELS else OLDEST


def _node_kinds(blob: bytes) -> Iterator[int]:
    header = XNNHeader.from_bytes(blob[: XNNHeader.EXPECTED_LENGTH])
    graph = Table.root(blob, header.flatbuffer_offset)
    return (node.number(0, "uint8") for node in graph.tables(1))
