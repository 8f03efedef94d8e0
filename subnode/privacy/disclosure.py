"""The parts of a subnode's profile and module state that it may send in plaintext."""

from cellfed_core.config import SubnodeSettings
from cellfed_core.data.columns.features import is_category
from cellfed_core.models.tasks import tasks
from cellfed_core.protocol import pb
from subnode.privacy.statistics_terms import list_names


def disclose_profile(settings: SubnodeSettings, profile: pb.DataProfile) -> pb.DataProfile:
    """Return `profile`; under `[privacy]` only its row counts and column names, and nothing derived from values."""
    if not settings.privacy.active_setting:
        return profile
    disclosed = pb.DataProfile()
    disclosed.CopyFrom(profile)
    disclosed.names_withheld = _may_have_names(settings) or bool(list_names(settings, profile))
    del disclosed.classes[:], disclosed.test_classes[:]
    disclosed.ClearField("weighted_training_rows")
    for index in reversed([index for index, name in enumerate(profile.features.names) if is_category(name)]):
        del disclosed.features.names[index], disclosed.features.units[index : index + 1]
        disclosed.input_shape[-1] -= 1
    if settings.data.task != "reinforcement":  # a policy's statistics are its environment's bounds
        for summary in filter(lambda summary: summary.mean, (disclosed.features, disclosed.targets)):
            summary.mean, summary.variance, summary.coarse, summary.withheld = b"", b"", False, True
    return disclosed


def disclose_state(settings: SubnodeSettings, state: pb.SavedState) -> pb.SavedState:
    """Return `state`; under `[privacy]` no values, since a step counter would reveal the row count and the samples."""
    return pb.SavedState(is_incomplete=state.affects_outputs) if settings.privacy.active_setting else state


def _may_have_names(settings: SubnodeSettings) -> bool:
    """Decide from settings only, so that neither the flag nor the extra sum leaks who has a class or a category."""
    data, privacy = settings.data, settings.privacy
    # Without `epsilon`, any column of a file may be text.
    may_have_categories = data.categories if privacy.epsilon else data.targets or data.beam_powers
    return bool(may_have_categories or (tasks[data.task].labels and not privacy.classes))
