"""One module a section. Each has `run(settings)`, which returns its figures."""
