"""The intermediate representation (IR) that the stages hand on, and tools to write and read it."""
