"""What the traces so far have shown of a model's use of autograd."""

from attrs import Factory, define


@define
class Learning:
    """A method is traced without autograd until it turns out to need it.

    `is_on` says that some method calls `backward` or `autograd.grad`. `grad_modes` has each method
    that needs autograd, with the gradient mode that it starts in. `attached` names the state that
    a call may leave with a graph behind it.
    """

    is_on: bool = False
    grad_modes: dict[str, bool] = Factory(dict)
    attached: set[str] = Factory(set)
