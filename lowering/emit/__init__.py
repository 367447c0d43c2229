"""Writing placed and planned methods as the bytes of a `.pte` file."""
