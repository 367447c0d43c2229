"""From declarations to the bytes of a program. `pipeline.lower` lists the stages."""

from multientry.lowering.upstream.logs import drop_torchao_noise

drop_torchao_noise()
