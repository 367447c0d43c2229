"""Deciding which memory each value lives in. Only here does anything become in-place."""
