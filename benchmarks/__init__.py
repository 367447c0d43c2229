"""multientry beside eager PyTorch, stock ExecuTorch and other runtimes: `python -m benchmarks`."""
