"""SCAFFOLD: adds c - c_k to every local gradient, which cancels the subnode's drift towards its local optimum.

The control variate c_k estimates subnode k's gradient from its last t steps, and c is the members' mean:

    c_k <- c_k - c + (G - M_k) / (t rate gain)

The paper has no local momentum. With it, gain = (1 - dampening) / (1 - momentum), and otherwise 1.

Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning", ICML 2020, option II.
"""

from collections.abc import Sequence
from typing import ClassVar

import cellfed
from cellfed import Bundles, Local, Server, Subnode, Upload


@cellfed.method
class Scaffold(cellfed.Method):
    """FedAvg with control variates that correct client drift."""

    tuned: ClassVar = {"federation.server_momentum": (0.0, 0.7)}

    def check(self, scenario: cellfed.Scenario) -> None:
        training = scenario.training
        if training.optimizer.lower() != "sgd" or training.schedule not in ("cosine", "constant"):
            raise cellfed.CellfedError(
                "`scaffold` infers gradients from steps, so it needs SGD and a built-in schedule"
            )
        dampening = training.optimizer_options.get("dampening", 0)
        if not isinstance(dampening, int | float) or dampening >= 1:
            raise cellfed.CellfedError(f"`scaffold` needs training.optimizer_options.dampening < 1, not {dampening!r}")

    def send(self, server: Server, subnode: Subnode) -> Bundles:
        return {"model": server.model, "control": server.state.get("control") or server.model.zeros()}

    def train(self, local: Local, received: Bundles) -> Bundles:
        initial_model, control = received["model"], received["control"]
        local_control = local.state.get("control") or control.zeros()
        trained = local.fit(initial_model, correction=control - local_control)
        total_step_size = local.steps * local.learning_rate * local.settings.training.get_momentum_gain()
        control_change = ((initial_model - trained) / total_step_size - control).with_buffers(local_control)
        local.state["control"] = local_control + control_change
        return {"model": trained, "control_change": control_change}

    def aggregate(self, server: Server, uploads: Sequence[Upload]) -> None:
        server.step(server.mean(uploads))
        for upload in uploads:
            upload.subnode.state["control"] = upload["control_change"] + upload.subnode.state.get("control", 0)
        # Recompute the mean, so that the control variates of departed subnodes are excluded.
        present_subnodes = [subnode for subnode in server.subnodes.values() if subnode.present]
        server.state["control"] = server.mean(present_subnodes, "control")
