"""A GPU must give what the CPU gives, through CUDA graphs, traces and kernels alike."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

import fedpoint as fp
from fedpoint.engines.simulator import execution

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def trace_at_once(monkeypatch):
    monkeypatch.setattr(execution, "_SECONDS_BEFORE_TRACING", 0)
    monkeypatch.setattr(execution, "_SECONDS_BEFORE_KERNELS", 0)
    torch.manual_seed(0)


def make_clients(shape=(6,), sizes=(24, 24, 17, 9, 3, 0)):
    return [(torch.randn(size, *shape, dtype=torch.float64), torch.randint(3, (size,))) for size in sizes]


def mlp():
    return nn.Sequential(nn.Linear(6, 80), nn.Tanh(), nn.Linear(80, 80), nn.Tanh(), nn.Linear(80, 3)).double()


def convnet():
    layers = nn.Conv2d(2, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.GroupNorm(2, 8), nn.Flatten(), nn.Linear(72, 3)).double()


def on_both(model, clients, method, tolerance=1e-9, **options):
    options = {"rounds": 4, "test": clients[0], **options}
    cpu, gpu = (fp.simulate(model, clients, method, device=device, **options) for device in ("cpu", "cuda"))
    for expected, found in zip(cpu.state_dicts, gpu.state_dicts, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
    tables = (torch.tensor(run.history.drop(columns="seconds").to_numpy(float)) for run in (gpu, cpu))
    torch.testing.assert_close(*tables, rtol=0, atol=tolerance, equal_nan=True)
    return gpu


METHODS = [
    fp.FedAvg(local_epochs=2, batch_size=8),
    fp.FedAvg(lr=lambda round: 0.1 / (1 + round), local_steps=3, batch_size=8, aggregate=fp.Median()),
    fp.SAVIC(local_epochs=1, batch_size=8, correct_drift=True, outer=fp.Nesterov(), clip=1.0),
    fp.SAVIC(scaling="oasis", local_steps=3, batch_size=8),
    fp.SAVIC(scaling="adahessian", scope="local", lr=1e-3, local_steps=2, batch_size=8),
    fp.DiLoCo(local_steps=3, batch_size=8),
    fp.FedVARP(local_steps=3, batch_size=8),
    fp.FedYogi(local_steps=3, batch_size=8),
    fp.FedGD(lr=0.1, batch_size=8),
]


@pytest.mark.parametrize("mode", ["stacked", "sequential"])
@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
def test_methods_agree_with_the_cpu(method, mode):
    result = on_both(mlp(), make_clients(), method, mode=mode, trials=2)
    assert "CUDA graphs" in result.execution.compilation.split(";")[0]
    assert "traced" in result.execution.compilation


@pytest.mark.parametrize(
    "conditions",
    [
        {"participation": fp.Bernoulli(0.6), "uplink": fp.TopK(0.3), "noise": fp.StudentT(3, 1e-3)},
        {"participation": fp.Buffered(2), "downlink": fp.Quantize(6), "noise": fp.Gaussian(1e-3)},
        {"participation": fp.Cohort(3), "uplink": fp.RandK(0.5), "downlink": fp.Round(1e-3)},
        {"sweep": {"lr": [1e-3, 3e-3]}, "noise": fp.Weibull(1, 1e-3)},
    ],
)
def test_conditions_agree_with_the_cpu(conditions):
    assert (
        on_both(mlp(), make_clients(), fp.SAVIC(local_steps=3, batch_size=8), trials=2, **conditions).stopped
        == "rounds"
    )


@pytest.mark.parametrize("name", ["FedGD", "Auto", "LBFGS", "Scaffold"])
def test_convex_models_agree_with_the_cpu(name):
    result = on_both(fp.Softmax(6, 3, l2=0.1), make_clients(), getattr(fp, name)(), trials=2)
    assert result.history["distance"].iloc[4] <= result.certificate


@pytest.mark.parametrize("mode", ["stacked", "sequential"])
def test_batch_norm_agrees_with_the_cpu(mode):
    result = on_both(
        convnet(), make_clients((2, 8, 8)), fp.FedAvg(lr=0.01, local_epochs=1, batch_size=8), mode=mode
    )
    assert result.model[3].num_batches_tracked == 12


@pytest.mark.parametrize("compile", [None, True])
def test_kernels_agree_with_the_cpu(monkeypatch, compile):
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    model, clients = convnet().float(), make_clients((2, 8, 8), [16] * 4)
    method = fp.FedAvg(lr=0.01, local_steps=2, batch_size=8)
    cpu = fp.simulate(model, clients, method, rounds=3, device="cpu")
    gpu = fp.simulate(model, clients, method, rounds=3, compile=compile)
    assert ", Triton kernels" in gpu.execution.compilation
    assert ("compiled from" in gpu.execution.compilation) == bool(compile)
    torch.testing.assert_close(gpu.state_dict, cpu.state_dict, rtol=0, atol=1e-5)


@pytest.mark.parametrize("method", [fp.FedAvg, fp.Scaffold])
def test_the_small_cnn_agrees_with_the_cpu(monkeypatch, method):
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    arguments = (
        fp.CNN((3, 12, 12), 3),
        make_clients((3, 12, 12), [16, 16, 11]),
        method(lr=0.01, local_epochs=1, batch_size=8),
    )
    cpu, gpu = (fp.simulate(*arguments, rounds=3, device=device) for device in ("cpu", "cuda"))
    assert ", Triton kernels" in gpu.execution.compilation
    torch.testing.assert_close(gpu.state_dict, cpu.state_dict, rtol=0, atol=1e-5)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


@pytest.mark.parametrize("scaling", ["adam", "oasis"])
def test_recurrent_models_agree_with_the_cpu(scaling):
    method = fp.SAVIC(scaling=scaling, local_steps=3, batch_size=8)
    assert on_both(Recurrent().double(), make_clients((4, 6)), method).execution.mode == "sequential"


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def test_a_model_that_cannot_be_captured_runs_eagerly_and_says_why():
    result = on_both(Branching(6, 3).double(), make_clients(), fp.FedAvg(local_steps=3))
    assert "no CUDA graphs, since" in result.execution.compilation


class Uncapturable(nn.Linear):
    def forward(self, x):
        if x.is_cuda:
            torch.cuda.synchronize()
        return super().forward(x)


def test_a_failed_capture_leaves_the_run_and_the_generator_sound():
    result = on_both(
        Uncapturable(6, 3).double(), make_clients(), fp.FedAvg(local_steps=3), mode="sequential", compile=None
    )
    assert result.stopped == "rounds"
    assert torch.rand(1, device="cuda").isfinite()


def test_replays_draw_new_dropout_masks_and_leave_the_generator_alone():
    # With a step of zero and a full batch, only the masks can move the loss.
    model = nn.Sequential(nn.Linear(6, 50), nn.Dropout(), nn.Linear(50, 3))
    before = torch.cuda.get_rng_state()
    runs = [fp.simulate(model, make_clients()[:2], fp.FedAvg(lr=0, local_steps=1), rounds=8)]
    assert runs[0].history["train_loss"].nunique() == 8
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("mode", [None, "sequential"])
def test_bf16_stays_close_to_float32(mode):
    model, clients = fp.CNN((2, 8, 8), 3), make_clients((2, 8, 8), [16] * 4)
    method, start = fp.FedAvg(local_steps=2, batch_size=8), parameters_to_vector(model.parameters())
    runs = (fp.simulate(model, clients, method, rounds=3, mode=mode, precision=one) for one in (None, "bf16"))
    exact, rough = (parameters_to_vector(run.model.parameters()) - start for run in runs)
    assert 0 < (rough - exact).norm() < 0.2 * exact.norm()


def test_a_checkpoint_continues_on_the_gpu(tmp_path):
    arguments = mlp(), make_clients(), fp.SAVIC(local_steps=3, batch_size=8)
    fp.simulate(*arguments, rounds=2, uplink=fp.TopK(0.3), checkpoint=tmp_path)
    continued = fp.simulate(*arguments, rounds=4, uplink=fp.TopK(0.3), checkpoint=tmp_path)
    straight = fp.simulate(*arguments, rounds=4, uplink=fp.TopK(0.3))
    torch.testing.assert_close(continued.state_dict, straight.state_dict, rtol=0, atol=1e-10)


def test_datasets_stream_to_the_gpu():
    clients = [torch.utils.data.StackDataset(*client) for client in make_clients()[:4]]
    assert on_both(mlp(), clients, fp.FedAvg(local_steps=3, batch_size=8)).execution.mode == "stacked"
