"""Models from installed packages, which bring registries, lazy mappings and data sets of their own."""

import re
from functools import partial

import pytest
import torch
from small_federations import assert_same_weights, labelled, network, seeded
from torch import nn

import fedpoint as fp
from fedpoint.engines.settings import digest_of_code

CLIENTS = labelled([4, 4])
METHOD = fp.FedAvg(lr=0.1, local_steps=1)
PACKAGE = """
from torch import nn

REGISTRY, SETTINGS, SCALE = {}, {"gain": 1.0}, 1.0


class Lazy(dict):
    def __getitem__(self, key):
        return dict.__getitem__(self, key)()

    def keys(self):
        return list(self)


class Options:
    weight = 1.0


def loss(output, target):
    return nn.functional.cross_entropy(output, target) * Options.weight * SETTINGS["gain"]


class Model(nn.Module):
    def __init__(self, name="first"):
        super().__init__()
        self.body = nn.Linear(4, 3).double()
        REGISTRY[name] = len(REGISTRY)

    def forward(self, x):
        return self.body(x) * SCALE * SETTINGS["gain"] * bool(REGISTRY)
"""


@pytest.fixture
def package():
    namespace = {"__name__": "zoo", "__file__": "/environment/site-packages/zoo.py"}
    exec(PACKAGE, namespace)
    return namespace


def run(model, rounds=2, clients=CLIENTS, **options):
    return fp.simulate(model, clients, METHOD, rounds=rounds, **options)


def test_a_run_continues_after_the_package_has_built_another_model(package, tmp_path):
    model = package["Model"]()
    run(model, 1, checkpoint=tmp_path)
    package["Model"]("second")
    assert_same_weights(run(model, checkpoint=tmp_path).model, run(model).model, 0)


def test_a_number_in_the_package_is_still_a_setting(package, tmp_path):
    model = package["Model"]()
    run(model, 1, checkpoint=tmp_path)
    package["SCALE"] = 2.0
    with pytest.raises(fp.InputError, match="model's code"):
        run(model, checkpoint=tmp_path)


@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.filterwarnings("ignore:.*another version of Python")
def test_a_checkpoint_as_the_first_release_described_it_continues(opaque, package, tmp_path, monkeypatch):
    model = package["Model"]()
    model.register_buffer("constant", torch.ones(2))
    with monkeypatch.context() as patch:
        patch.setattr(
            "fedpoint.engines.simulator.identity.digest_of_code", lambda m, **_: digest_of_code(m, m)
        )
        patch.setattr("fedpoint.engines.checkpoints._BYTECODE", None)
        if opaque:
            patch.setattr("fedpoint.models.survey._evident_obstacle", lambda *_: "it is opaque")
        run(model, 1, checkpoint=tmp_path, mode="sequential")
    for rounds in (2, 3):
        continued = run(model, rounds, checkpoint=tmp_path, mode="sequential")
        assert_same_weights(continued.model, run(model, rounds).model)


def test_a_table_that_an_installed_loss_reads_is_a_setting(package, tmp_path):
    run(network(), 1, loss=package["loss"], checkpoint=tmp_path)
    package["SETTINGS"]["gain"] = 2.0
    with pytest.raises(fp.InputError, match="loss was"):
        run(network(), loss=package["loss"], checkpoint=tmp_path)


def test_a_setting_in_the_package_that_changes_in_the_run_is_not_frozen_into_a_trace(package, monkeypatch):
    monkeypatch.setattr("fedpoint.engines.simulator.execution._SECONDS_BEFORE_TRACING", 0)
    model, ends = package["Model"](), []
    for compile in (None, False):
        package["SETTINGS"]["gain"] = 1.0
        simulation = fp.Simulation(model, CLIENTS, METHOD, rounds=3, compile=compile)
        for _ in simulation:
            package["SETTINGS"]["gain"] *= 2
        ends.append(simulation.result().model)
    assert_same_weights(*ends)


def test_nor_is_an_attribute_of_one_of_its_classes(package, monkeypatch):
    monkeypatch.setattr("fedpoint.engines.simulator.execution._SECONDS_BEFORE_TRACING", 0)
    simulation = fp.Simulation(network(), CLIENTS, METHOD, rounds=2, loss=package["loss"])
    for _ in simulation:
        package["Options"].weight = 0.0
    assert simulation.result().history["train_loss"].iloc[-1] == 0


def test_a_mapping_that_builds_its_values_is_not_taken_for_state(package, tmp_path):
    activations = package["Lazy"](smooth=nn.Tanh)

    def loss(output, target):
        return nn.functional.cross_entropy(activations["smooth"](output), target)

    assert run(network(), loss=loss, checkpoint=tmp_path).execution.mode == "stacked"


class Reflective(nn.Linear):
    def forward(self, x):
        return x @ self._parameters["weight"].T + self.bias


def test_code_that_reads_a_modules_own_tables_does_not_make_the_start_a_setting(tmp_path):
    first, second = (seeded(partial(Reflective, 4, 3), seed).double() for seed in (0, 1))
    run(first, 1, checkpoint=tmp_path)
    assert_same_weights(run(second, checkpoint=tmp_path).model, run(first).model, 0)


class Table:
    """A data set that does not inherit from Dataset."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


@pytest.mark.parametrize("split", [False, True])
def test_anything_that_serves_rows_by_number_is_a_data_set(split):
    pairs = fp.partition(CLIENTS[0], 2) if split else CLIENTS
    tables = fp.partition(Table(*CLIENTS[0]), 2) if split else [Table(*pair) for pair in pairs]
    found, expected = (run(network(), clients=clients, test=clients) for clients in (tables, pairs))
    assert_same_weights(found.model, expected.model)
    assert found.per_client.test_loss.tolist() == pytest.approx(expected.per_client.test_loss.tolist())


class Talkative(nn.Linear):
    def forward(self, x):
        scores = super().forward(x)
        return {"scores": scores, "size": scores.norm(), "cache": object()}


def test_the_default_loss_names_an_output_that_is_no_tensor():
    with pytest.raises(fp.InputError, match=re.escape("gives a dict. Pass loss=lambda output")):
        run(Talkative(4, 3))


def test_a_metric_gets_the_tensors_of_an_output_that_also_holds_other_things():
    x, y = CLIENTS[0]
    result = run(
        Talkative(4, 3).double(),
        loss=lambda output, target: nn.functional.cross_entropy(output["scores"].mul_(2), target),
        test=(x, y),
        metrics={"sum": lambda output, target: output["scores"].sum()},
    )
    with torch.no_grad():
        assert result.history["sum"].iloc[-1] == pytest.approx(result.model(x)["scores"].sum().item())
