"""The wrappers that add a component to a module's tensor names: `torch.compile` and `DataParallel`."""

from torch import nn

from cellfed_core.models.tensor_names import COMPILED_ATTRIBUTE

_PARALLEL_TYPES = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def list_wrapped_paths(module: nn.Module) -> list[str]:
    """Return the path of each module that is directly inside a `DataParallel`."""
    layers = module.named_modules(remove_duplicate=False)
    return [f"{path}.module".removeprefix(".") for path, layer in layers if isinstance(layer, _PARALLEL_TYPES)]


def unwrap_module(module: nn.Module) -> nn.Module:
    """Return the innermost module of `module`, without `torch.compile` and `DataParallel` wrappers."""
    inner = module._modules.get("module" if isinstance(module, _PARALLEL_TYPES) else COMPILED_ATTRIBUTE)
    return module if inner is None else unwrap_module(inner)
