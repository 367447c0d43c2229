"""From declarations to the bytes of a program. `pipeline.lower` lists the stages."""
