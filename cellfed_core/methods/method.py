"""The base classes of federated methods. The default hooks implement FedAvg."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from cellfed_core.aggregation.requirements import Capability, Declaration
from cellfed_core.config import Scenario
from cellfed_core.config.schema.learning import StructureParameters
from cellfed_core.errors import CellfedError
from cellfed_core.methods.bundles import MODEL, PERSONALIZED, Bundles
from cellfed_core.methods.weights import Weights
from cellfed_core.protocol.model_types import TypeName

if TYPE_CHECKING:
    from ai_mgmt_node.federation.server import Server, Subnode, Upload
    from subnode.client.local import Local


class Method:
    """A federated method. Subclass attributes are settings; mutable state is in `server.state` or `local.state`."""

    model_type: ClassVar[TypeName] = "global"
    """The type of every subnode."""
    server_momentum: ClassVar[float] = 0.0
    """Applies where `federation.server_momentum` is not set."""
    scheduled: ClassVar[bool] = True
    """False lets every member train in every round, with no selection and no resource block."""
    pools_rows: ClassVar[bool] = False
    """If True, the simulator gives all subnodes' training rows to the first subnode."""
    reads: ClassVar[Sequence[str]] = ()
    """The method-specific scenario settings that this method reads, such as `personalization.mu`."""
    needs_only_sum: ClassVar[bool] = True
    """Whether `aggregate` accepts one upload holding the weighted mean. An override must declare this again."""
    summed_form: ClassVar["type[Method] | None"] = None
    """The method that replaces this one when only the sum of the uploads is available."""
    tuned: ClassVar[Mapping[str, Sequence[float]]] = {}
    """For `compare`: candidate values for the method's settings, or for scenario settings by dotted key."""

    def check(self, scenario: Scenario) -> None:
        """Raise CellfedError, before the run, if the method does not support `scenario`."""

    def kept_layers(self, scenario: Scenario) -> Sequence[str]:
        """Return the layers that are trained on each subnode under `scenario` and never uploaded."""
        return ()

    def choose_sizes(
        self, scenario: Scenario, sizes: StructureParameters, subnode_id: str, capability: float
    ) -> Mapping[str, Any]:
        """Return the `[model]` sizes, such as `hidden`, that replace those in `sizes` for one subnode of `scenario`.

        `capability` is the speed of `subnode_id` in samples per second, or 0 if it is unknown.
        """
        return {}

    def why_global_is_untrained(self, scenario: Scenario, individualized: bool) -> str:
        """Return the reason for `predict` to reject the global model, or "" if there is none.

        `individualized` is whether any subnode was ever individualized in the run of `scenario`.
        """
        return "some of its layers were trained only on the subnodes" if self.kept_layers(scenario) else ""

    # The server hooks run on the management node, in NumPy.

    def send(self, server: "Server", subnode: "Subnode") -> Bundles:
        """Return the bundles for `subnode`. It may be called repeatedly in a round, so it must not modify `server`."""
        return {MODEL: server.model}

    def aggregate(self, server: "Server", uploads: Sequence["Upload"]) -> None:
        """Update `server` from the round's `uploads`, which are in subnode id order."""
        server.step(server.mean(uploads))

    def catch_up(self, server: "Server", upload: "Upload") -> None:
        """Merge a newly joined individualized subnode's `upload` into `server` (S1107). Overriding enables catch-up."""

    # The subnode hooks.

    def train(self, local: "Local", received: Bundles) -> Bundles:
        """Train on `local`, starting from the `received` bundles, and return the bundles to upload."""
        return {MODEL: local.fit(received[MODEL])}

    def model(self, local: "Local", received: Bundles) -> Weights:
        """Return the weights that `local` uses and is evaluated with, given `received`. It must not modify state."""
        shared: Weights = received[MODEL]
        return (
            shared | received[PERSONALIZED]
            if PERSONALIZED in received and (local.individualized or not shared)
            else shared
        )

    def finish(self, local: "Local", received: Bundles) -> Weights:
        """Return the final weights of `local`, given the bundles `received` after the last round. It may train."""
        return self.model(local, received)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise CellfedError(
            f"self.{name} would be shared by subnodes and lost on a restart; keep it in server.state or local.state"
        )


class TestedMethod(Method):
    """A method whose tests select each subnode's type, and its own share from `personalization.own_shares`."""

    __test__ = False  # Prevents pytest from collecting this class in a user's module.

    def check(self, scenario: Scenario) -> None:
        if type(self).candidate is TestedMethod.candidate and scenario.tests.rule == "compare":
            raise CellfedError(f"{type(self).__name__} needs `candidate`, or a tests.rule that shows no trial models")

    def send_trials(self, server: "Server", subnode: "Subnode") -> Bundles:
        """Return the bundles that `candidate` needs on `subnode`, in addition to those of a global subnode."""
        return {}

    def candidate(self, local: "Local", received: Bundles, own_share: float) -> Weights:
        """Return the model that `local` would build from `received` if it were individualized with `own_share`."""
        raise CellfedError(f"{type(self).__name__} needs `candidate`, or a tests.rule that shows no trial models")


def overrides_any_hook(method: Method, *hooks: str) -> bool:
    """Return whether the class of `method` overrides any of `hooks`."""
    return any(getattr(type(method), hook) is not getattr(Method, hook) for hook in hooks)


def declare_method(method: Method) -> Declaration:
    """Return what `method` requires. A subclass that overrides `aggregate` does not inherit `needs_only_sum`."""
    attributes = next(vars(base) for base in type(method).__mro__ if {"needs_only_sum", "aggregate"} & set(vars(base)))
    requires = {}
    if not attributes.get("needs_only_sum") or overrides_any_hook(method, "catch_up"):
        requires[Capability.INDIVIDUAL_UPDATES] = "to aggregate them"
    if overrides_any_hook(method, "send") and overrides_any_hook(method, "aggregate"):
        requires[Capability.SERVER_STATE] = "in `send`"
    if overrides_any_hook(method, "choose_sizes"):
        requires[Capability.MIXED_LAYOUTS] = "for its subnodes' sizes"
    if method.pools_rows:
        requires[Capability.ROWS] = "to pool them"
    return Declaration(requires)


def supports_cell_aggregation(method: Method, scenario: Scenario) -> bool:
    """Return whether cells, which hold only the model and the sum of their uploads, can aggregate for `method`."""
    reads_each_upload = scenario.attack.kind != "none" and not scenario.sum_only_setting
    return scenario.federation.aggregator == "mean" and not (declare_method(method).requires or reads_each_upload)
