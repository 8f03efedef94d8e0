"""Saved models name their tensors as the plain module does, without `torch.compile` and `DataParallel` wrappers."""

from collections.abc import Collection

COMPILED_ATTRIBUTE = "_orig_mod"


def get_plain_name(name: str, wrapped_paths: Collection[str] = ()) -> str:
    """Remove each wrapper's component from `name`. `wrapped_paths` are the modules inside a `DataParallel`."""
    components = name.split(".")
    return ".".join(
        component
        for index, component in enumerate(components)
        if component != COMPILED_ATTRIBUTE and ".".join(components[: index + 1]) not in wrapped_paths
    )


def match_saved_names(
    saved_names: Collection[str], module_names: Collection[str], wrapped_paths: Collection[str]
) -> dict[str, str]:
    """Map each of `saved_names` to the module's name for that tensor. Older files include the wrappers' components."""
    if set(saved_names) == set(module_names):
        return {name: name for name in saved_names}
    by_plain_name = {get_plain_name(name, wrapped_paths): name for name in module_names}
    return {name: by_plain_name.get(get_plain_name(name), name) for name in saved_names}
