"""Frozen records that describe a program. Nothing here imports ExecuTorch."""
