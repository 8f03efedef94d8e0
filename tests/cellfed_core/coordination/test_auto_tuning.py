"""`training.auto_tune` and `stopping.plateau_rounds`."""

from types import SimpleNamespace

import numpy as np
import pytest

import cellfed
from cellfed.scenarios import load_scenario
from cellfed_core.coordination.member import Member
from cellfed_core.coordination.progress import Progress
from cellfed_core.coordination.tuning import Tuner
from cellfed_core.protocol import pb

RETAIN, RESTORE = pb.BEST_MODELS_ACTION_RETAIN, pb.BEST_MODELS_ACTION_RESTORE
OVERFITTING = {"rounds": 14, "federation.measure_every": 0}


def run_tuner(errors, training_rows=1000, moved_from=None, **overrides):
    """Return the action of each round and the final state, for one member that reports `errors`."""
    scenario, progress = load_scenario("clusters", {"rounds": len(errors)} | overrides), Progress()
    tuner, actions = Tuner(scenario, progress, SimpleNamespace(record_event=lambda *_, **__: None)), []
    for progress.finished_rounds, error in enumerate(errors):
        member = Member("a", "", False, training_rows=training_rows, validation_rows=400)
        member.validation_loss, member.validation_metric = error**2, error
        member.surroundings = "new" if moved_from and progress.finished_rounds >= moved_from else "old"
        tuner.commit_decision(decision := tuner.decide_round([member], {"a"}))
        actions.append(decision.best_models)
    return actions, progress.tuning


@pytest.mark.parametrize(("training_rows", "expected"), [(100, 1), (320, 2), (10_000, 3)])
def test_steps_grow_while_validation_improves_within_the_epoch_limit(training_rows, expected):
    actions, state = run_tuner([0.95**index for index in range(30)], training_rows)
    assert (set(actions), state.step_factor, state.rate_factor) == ({RETAIN}, expected, 1)


def test_steps_do_not_grow_on_a_plateau():
    assert run_tuner([1.0] * 30)[1].step_factor == 1


def test_repeated_overfitting_halves_the_rate_and_then_adds_weight_decay():
    actions, state = run_tuner([2, 1, *[1.2] * 4, 1, *[1.2] * 4, 1, 1])
    assert [index for index, action in enumerate(actions) if action == RESTORE] == [5, 10]
    assert (state.rate_factor, state.weight_decay, state.best_round) == (0.25, 0.01, 12)


@pytest.mark.parametrize(("last_error", "is_restored"), [(1.005, False), (1.02, True), (float("nan"), True)])
def test_last_round_restores_only_from_a_clearly_worse_model(last_error, is_restored):
    assert (run_tuner([2, 1, last_error])[0][-1] == RESTORE) == is_restored


def test_models_from_before_a_move_are_not_restored():
    assert RESTORE not in run_tuner([2, 1, *[3] * 8], moved_from=2)[0]


def make_noisy_data():
    rng = np.random.default_rng(100)
    features = {f"s{index}": rng.normal(size=(100, 20)) for index in range(3)}
    return {name: (x, x[:, 0] + rng.normal(size=100)) for name, x in features.items()}


def read_tuning_events(result):
    return [record["fields"] for record in result.trace("Tuning")]


def predict_all(result, data):
    return np.concatenate([result.model(name).predict(x) for name, (x, _) in data.items()])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"federation.method": "local"},
        *(
            pytest.param(settings, marks=pytest.mark.thorough)
            for settings in (
                {"federation.method": "fedavgm", "federation.central_nodes": 2},
                {"federation.timing": "buffered", "federation.buffer": 2},
                {"privacy.secure_aggregation": True},
            )
        ),
    ],
    ids=str,
)
def test_run_ends_near_its_best_validation(settings):
    result = cellfed.simulate(data=make_noisy_data(), set=OVERFITTING | settings)
    errors = [row["validation"] for row in result.rounds]
    # A buffered upload validates a model that is older than the one that is retained for it.
    tolerance = 1.1 if "federation.buffer" in settings else 1.05
    assert max(errors[3:]) > 1.05 * errors[-1] and errors[-1] < tolerance * min(errors)
    assert read_tuning_events(result)[0]["learning_rate"] == 0.05


def test_plateau_stops_a_run_without_changing_manual_training():
    data, settings = make_noisy_data(), {"training.schedule": "constant", "tests.every": 0}
    result = cellfed.simulate(data=data, set=settings | {"stopping.plateau_rounds": 3})
    errors = [row["validation"] for row in result.rounds]
    assert result.summary["stopped_by"] == "plateau" and len(errors) == np.argmin(errors[:-1]) + 5
    reference = cellfed.simulate(data=data, set=settings | {"rounds": len(errors)})
    assert np.array_equal(predict_all(result, data), predict_all(reference, data))


@pytest.mark.thorough
def test_chosen_settings_can_be_copied_into_a_scenario():
    data = make_noisy_data()
    tuned = cellfed.simulate(data=data, set=OVERFITTING)
    copied = cellfed.simulate(data=data, set=OVERFITTING | tuned.summary["tuning"]["settings"])
    assert not copied.scenario.training.auto_tune and copied.mean == pytest.approx(tuned.mean, rel=0.1)


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["adaptive", "local"])
def test_resumed_run_restores_the_same_models(tmp_path, method):
    data, settings = make_noisy_data(), OVERFITTING | {"federation.method": method}
    expected = cellfed.simulate(data=data, set=settings)

    def interrupt(row):
        if row["round"] == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cellfed.simulate(data=data, set=settings, out=tmp_path / "run", on_round=interrupt)
    resumed = cellfed.simulate(data=data, set=settings, out=tmp_path / "run", resume=True)
    assert np.array_equal(predict_all(resumed, data), predict_all(expected, data))


@pytest.mark.thorough
def test_live_run_equals_the_simulation():
    data = make_noisy_data()
    live, simulated = (start(data=data, set=OVERFITTING) for start in (cellfed.run, cellfed.simulate))
    assert read_tuning_events(live) == read_tuning_events(simulated) != []
    assert np.array_equal(predict_all(live, data), predict_all(simulated, data))


@pytest.mark.thorough
def test_resume_and_start_from_keep_the_network(tmp_path):
    settings = {"federation.subnodes": 3}
    for name, overrides in (("tuned", {}), ("manual", {"training.iterations": 2})):
        first = cellfed.simulate("clusters", set=settings | overrides | {"rounds": 1}, out=tmp_path / name)
        structure = first.scenario.model.structure
        for overrides in ({"rounds": 2}, {"rounds": 3, "training.learning_rate": 0.05}, {"rounds": 4}):
            resumed = cellfed.simulate("clusters", set=overrides, out=tmp_path / name, resume=True)
            assert (resumed.scenario.model.structure, resumed.scenario.training.auto_tune) == (
                structure,
                name == "tuned",
            )
        continued = cellfed.simulate("clusters", set=settings | {"rounds": 1, "model.start_from": str(first.path)})
        assert continued.scenario.model.structure == structure
