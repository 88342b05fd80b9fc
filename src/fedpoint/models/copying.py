"""Copies of a user's module that train as the module itself would."""

import copy

from torch import Tensor, nn

from fedpoint.errors import InputError


def copy_module(module: nn.Module) -> nn.Module:
    """A deep copy that also keeps hooks on gradients, and what pruning or weight norm has computed."""
    held = (value for part in module.modules() for value in (*vars(part).values(), *part._buffers.values()))
    memo = {id(one): one.detach().clone() for one in held if isinstance(one, Tensor) and not one.is_leaf}
    try:
        twin = copy.deepcopy(module, memo)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"The model cannot be copied ({error}). Keep open files and locks out of its attributes."
        ) from error
    for parameter in module.parameters():
        for hook in (parameter._backward_hooks or {}).values() if parameter.requires_grad else ():
            memo[id(parameter)].register_hook(hook)
    return twin
