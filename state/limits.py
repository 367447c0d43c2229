"""The sizes past which a declaration or a file is refused."""

METHODS = 1_000
BUFFERS = 10_000
NESTING = 32
THREADS = 256
STATE_BYTES = 16 * 2**30
# ExecuTorch keeps a tensor's sizes in 32 bits, and a write may see its buffer as one dimension.
TENSOR_ELEMENTS = 2**31 - 1
TENSOR_RANK = 16
# A method is traced once for each range of sizes that its Python code treats differently.
SIZE_RANGES = 8
# It is also traced once for each form of the state kept in Python,
FORMS = 256
# and for each path through the branches on run-time values that cannot be merged.
PATHS = 128
