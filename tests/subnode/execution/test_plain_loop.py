"""With one subnode, `fedavg` must equal a plain training loop over the same batches."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim
from torch.optim import lr_scheduler

import cellfed
from cellfed_core.common.seeds import create_generator, derive_seed
from cellfed_core.models.tensors import map_nested
from subnode.execution import dispatch
from subnode.execution.batches import sample_batch_indices
from subnode.execution.optimizers import Parameters
from tests.cellfed.api.module_cases import CASES, ROW_COUNT, Case, build_dense, make_floats, make_labels

ROUND_COUNT, STEP_COUNT, BATCH_SIZE, CLIP_NORM = 3, 3, 8, 0.8
SETTINGS = {
    "rounds": ROUND_COUNT,
    "federation.method": "fedavg",
    "data.validation_share": 0,
    "data.test_share": 0,
    "training.iterations": STEP_COUNT,
    "training.batch_size": BATCH_SIZE,
    "training.clip_norm": CLIP_NORM,
    "training.schedule": "constant",
}
SGD = partial(optim.SGD, lr=0.1, momentum=0.5, weight_decay=0.01)


def seed_everything(seed):
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def call_module(module, rows):
    return module(**rows) if isinstance(rows, dict) else module(*rows) if isinstance(rows, tuple) else module(rows)


def train_plain_loop(case, rows, optimizer, schedule, every_step, clip):
    seed_everything(0)
    module = case.module()
    if any(map(nn.parameter.is_lazy, module.parameters())):
        seed_everything(0)
        module.eval()(rows[0])
        module.train()
    optimizer = optimizer(Parameters((weight for weight in module.parameters() if weight.requires_grad), module))
    scheduler = schedule and schedule(optimizer)
    order = create_generator(0, "split", "only").permutation(ROW_COUNT)
    for round in range(ROUND_COUNT):
        seed_everything(seed := derive_seed(derive_seed(0, "training", "only"), round))
        for indices in sample_batch_indices(ROW_COUNT, BATCH_SIZE, STEP_COUNT, seed):

            def closure(indices=indices):
                features, targets = map_nested(lambda side: side[order[indices]], rows)
                optimizer.zero_grad()
                (loss := case.loss(call_module(module, features), targets)).backward()
                if clip:
                    nn.utils.clip_grad_norm_(module.parameters(), clip)
                return loss

            optimizer.step(closure)
            if scheduler and every_step:
                scheduler.step()
        if scheduler and not every_step:
            scheduler.step()
    return module.state_dict()


@pytest.fixture
def stack_calls(monkeypatch):
    """Record the calls of `train_stack`, excluding those of the numeric check."""
    calls, train_stack = [], dispatch.train_stack
    monkeypatch.setattr(dispatch, "train_stack", lambda *arguments: calls.append(arguments) or train_stack(*arguments))
    return calls


def assert_matches_plain_loop(case, optimizer=SGD, schedule=None, every_step=False, clip=CLIP_NORM, **overrides):
    seed_everything(1)
    rows = case.rows()
    expected = train_plain_loop(case, rows, optimizer, schedule, every_step, clip)
    seed_everything(0)
    module = case.module()
    initial_state = {
        name: tensor.clone() for name, tensor in module.state_dict().items() if not nn.parameter.is_lazy(tensor)
    }
    result = cellfed.simulate(
        model=module,
        data={"only": rows},
        loss=case.loss if case.passes_loss else None,
        optimizer=optimizer,
        schedule=schedule,
        set=SETTINGS
        | {"training.clip_norm": clip}
        | {key.replace("__", "."): value for key, value in overrides.items()},
    )
    prefix = "module." if isinstance(module, nn.DataParallel) else "_orig_mod."
    plain_state = {name.removeprefix(prefix): tensor for name, tensor in expected.items()}
    torch.testing.assert_close(load_file(result.directory.get_model_path()), plain_state, atol=2e-5, rtol=1e-4)
    assert any(not torch.equal(initial_state[name], expected[name]) for name in initial_state)
    assert all(torch.equal(module.state_dict()[name], initial_state[name]) for name in initial_state), (
        "the input module was mutated"
    )


@pytest.mark.parametrize("name", CASES)
def test_a_module_trains_as_in_a_plain_loop(name, stack_calls):
    assert_matches_plain_loop(CASES[name])
    assert bool(stack_calls) == CASES[name].stacks


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.stacks])
def test_stackable_module_matches_plain_loop_when_stacking_is_disabled(name, stack_calls, monkeypatch):
    monkeypatch.setattr(dispatch, "_compute_stack_size", lambda _: 0)
    assert_matches_plain_loop(CASES[name])
    assert not stack_calls


ELEMENTWISE = "SGD Adam AdamW Adamax NAdam RAdam RMSprop Rprop Adagrad Adadelta ASGD"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("SGD", "Adam", "NAdam", "LBFGS") else pytest.mark.slow)
        for name in (*ELEMENTWISE.split(), "Adafactor", "LBFGS")
    ],
)
def test_torch_optimizer_state_persists_across_rounds(name, stack_calls):
    options = {"max_iter": 2} if name == "LBFGS" else {}
    assert_matches_plain_loop(CASES["dense"], partial(getattr(optim, name), lr=0.02, **options))
    assert bool(stack_calls) == (name in ELEMENTWISE.split())


@pytest.mark.parametrize("name", ["complex", "batch norm held in eval", "float64", "unused layer"])
def test_adam_matches_plain_loop_where_the_fused_kernel_is_unsuitable(name):
    assert_matches_plain_loop(CASES[name], partial(optim.Adam, lr=0.02, weight_decay=0.1))


@pytest.mark.slow
def test_compiled_module_matches_plain_loop():
    assert_matches_plain_loop(Case(lambda: torch.compile(build_dense(nn.BatchNorm1d(6)), backend="eager")))


def test_sparse_gradients():
    case = Case(lambda: nn.EmbeddingBag(9, 2, sparse=True), lambda: (make_labels(9, 3), make_floats(2)))
    assert_matches_plain_loop(case, partial(optim.SparseAdam, lr=0.1), clip=0)


def test_parameter_groups_with_lambda_scheduler_match_plain_loop():
    def create_grouped_optimizer(weights):
        first, last = weights.get_submodule("0"), weights.get_submodule("2")
        return optim.AdamW([{"params": first.parameters(), "lr": 0.001}, {"params": last.parameters()}], lr=0.05)

    assert_matches_plain_loop(
        Case(build_dense),
        create_grouped_optimizer,
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (1 + n)),
    )


@pytest.mark.parametrize(
    ("schedule", "every_step", "overrides"),
    [
        (partial(lr_scheduler.StepLR, step_size=2, gamma=0.1), False, {}),
        (partial(lr_scheduler.ExponentialLR, gamma=0.7), True, {"training__schedule_every": "step"}),
        (partial(lr_scheduler.OneCycleLR, max_lr=0.5, total_steps=ROUND_COUNT * STEP_COUNT), True, {}),
    ],
)
def test_torch_scheduler_matches_plain_loop(schedule, every_step, overrides):
    assert_matches_plain_loop(CASES["dense"], schedule=schedule, every_step=every_step, **overrides)


def test_plateau_scheduler_lowers_the_learning_rate():
    data = {"only": (np.ones((8, 1)), np.zeros(8))}
    # No loss improves on the first by `threshold`, so the learning rate is 0 from round 3 on.
    plateau = partial(lr_scheduler.ReduceLROnPlateau, factor=0.0, patience=0, threshold=100.0, threshold_mode="abs")

    def train_bias(rounds):
        settings = SETTINGS | {"rounds": rounds, "training.learning_rate": 0.01}
        return (
            cellfed.simulate(model=lambda: nn.Linear(1, 1), data=data, schedule=plateau, set=settings)
            .model()
            .module.bias
        )

    assert train_bias(1) != train_bias(2) == train_bias(4)
