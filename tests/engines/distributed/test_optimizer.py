"""LocalOptimizer as a single client, beside PyTorch's own optimizers."""

import copy

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from engines.distributed.problems import clients, network, train, weights
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import fedpoint as fp
from fedpoint.engines.distributed import slices

(DATA,) = clients([16])
ADAMW = fp.DiLoCo(lr=0.01, weight_decay=0.1, local_steps=3, outer=None)


def loss_of(model):
    return cross_entropy(model(DATA[0].to(next(model.parameters()))), DATA[1])


def assert_same(first, second, tolerance=1e-12):
    torch.testing.assert_close(weights(first), weights(second), atol=tolerance, rtol=0)


def groups(model):
    return [{"params": model[0].parameters(), "lr": 0.03}, {"params": [model[2].weight], "weight_decay": 0.0}]


@pytest.mark.parametrize(
    ("method", "reference"),
    [
        (ADAMW, lambda params: torch.optim.AdamW(params, 0.01, weight_decay=0.1)),
        (
            fp.FedAvg(lr=0.1, momentum=0.9, weight_decay=0.1, local_steps=3),
            lambda params: torch.optim.SGD(params, 0.1, 0.9, weight_decay=0.1),
        ),
    ],
)
def test_groups_and_a_scheduler_act_as_in_pytorch(method, reference):
    own, other = network(), network()
    for model, opt in (
        (own, fp.LocalOptimizer(own, method, params=groups(own))),
        (other, reference(groups(other))),
    ):
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 10)
        for _ in range(8):
            loss_of(model).backward()
            opt.step()
            model.zero_grad()
            scheduler.step()
    assert_same(own, other)
    assert torch.equal(own[2].bias, network()[2].bias)


@pytest.mark.parametrize(
    "register",
    [
        torch.optim.Optimizer.register_step_pre_hook,
        torch.optim.Optimizer.register_step_post_hook,
        lambda opt, hook: register_optimizer_step_pre_hook(hook),
        lambda opt, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_a_step_hook_runs_once_a_step_while_it_is_registered(register):
    model, calls = network(), []
    opt = fp.LocalOptimizer(model, ADAMW)
    train(model, opt, DATA, 1)
    with register(opt, lambda optimizer, args, kwargs: calls.append(optimizer)):
        train(model, opt, DATA, 2)
    train(model, opt, DATA, 1)
    assert calls == [opt, opt]


def test_the_profiler_sees_each_step():
    model = network()
    opt = fp.LocalOptimizer(model, ADAMW)
    with torch.autograd.profiler.profile() as profile:
        train(model, opt, DATA, 2)
    assert [event.name for event in profile.function_events].count("Optimizer.step#LocalOptimizer.step") == 2


@pytest.mark.parametrize("enabled", [True, False])
def test_a_step_leaves_the_grad_mode_as_it_was(enabled):
    model = network()
    opt = fp.LocalOptimizer(model, ADAMW)
    with torch.set_grad_enabled(enabled):
        opt.step(lambda: loss_of(model))
        assert torch.is_grad_enabled() == enabled
        with pytest.raises(ZeroDivisionError):
            opt.step(lambda: 1 / 0)
        assert torch.is_grad_enabled() == enabled


class LateUpdates(fp.methods.Part):
    local = False

    def server_state(self, x):
        return {"waiting": torch.zeros_like(x)}

    def update(self, server, summary):
        latest, summary.mean["update"] = summary.mean["update"], server["waiting"]
        return {"waiting": latest}


def test_a_lone_ranks_reply_is_the_mean_unless_it_is_not_finite():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    opt, path = fp.LocalOptimizer(model, fp.FedAvg(lr=1.0, local_steps=1, outer=LateUpdates()), weight=3), []
    with pytest.warns(RuntimeWarning, match="Round 3 dropped rank 0"):
        for slope in (1.0, 2.0, torch.inf, 4.0, 8.0):
            model.weight.grad = torch.tensor([[slope]])
            opt.step()
            path.append(model.weight.item())
    assert path == [0, -1, -1, -3, -7]
    assert opt.dropped == [(3, 0)]


def test_a_step_size_may_become_a_tensor_that_changes_in_place():
    model, rate, path = nn.Linear(1, 1, bias=False), torch.tensor(0.0), []
    nn.init.zeros_(model.weight)
    opt, model.weight.grad = fp.LocalOptimizer(model, fp.FedAvg(lr=1.0)), torch.ones(1, 1)
    for value in (1.0, 1.0, 2.0, 4.0, 1.0):
        opt.param_groups[0]["lr"] = rate.fill_(value) if path else value
        opt.step()
        path.append(model.weight.item())
    assert path == [-1, -2, -4, -8, -9]


@pytest.mark.parametrize("odd, total", [(None, 2), (torch.tensor([4.0]).to_sparse(), 6)])
def test_a_gradient_may_be_missing_or_sparse_in_one_step(odd, total):
    model = nn.ParameterList([torch.zeros(1), torch.zeros(1)])
    opt = fp.LocalOptimizer(model, fp.FedAvg(lr=1.0))
    for second in (torch.ones(1), odd, torch.ones(1)):
        model[0].grad, model[1].grad = torch.ones(1), second
        opt.step()
    assert [parameter.item() for parameter in model] == [-3, -total]


def test_accumulation_and_a_grad_scaler_change_nothing():
    plain, scaled, method = network().float(), network().float(), fp.SAVIC(lr=0.01, local_steps=2)
    train(plain, fp.LocalOptimizer(plain, method), (DATA[0].float(), DATA[1]), 5)
    opt, scaler = fp.LocalOptimizer(scaled, method), torch.amp.GradScaler("cpu")
    for step in range(5):
        for x, y in zip(DATA[0].float().chunk(2), DATA[1].chunk(2), strict=True):
            scaler.scale(cross_entropy(scaled(x), y) / 2).backward()
        if step % 2:
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()
        opt.zero_grad(set_to_none=False)
    assert_same(plain, scaled, 1e-5)


@pytest.mark.parametrize("statistic", ["accumulated", "fresh-squares"])
@pytest.mark.parametrize("backward", [True, False])
@pytest.mark.parametrize("leftover", [None, "kept", "zeroed"])
def test_a_closure_alone_can_drive_the_steps(statistic, backward, leftover):
    plain, driven = network(norm=True), network(norm=True)
    method = fp.SAVIC(lr=0.01, local_steps=2, statistic=statistic)
    train(plain, fp.LocalOptimizer(plain, method), DATA, 5)
    for parameter in driven.parameters():
        parameter.grad = leftover and torch.ones_like(parameter)
    opt = fp.LocalOptimizer(driven, method)
    if leftover == "zeroed":
        opt.zero_grad(set_to_none=False)

    def closure():
        opt.zero_grad()
        loss = loss_of(driven)
        if backward:
            loss.backward()
        return loss

    losses = [opt.step(closure).item() for _ in range(5)]
    assert losses[0] == loss_of(network(norm=True)).item() > losses[-1]
    assert_same(plain, driven)


@pytest.mark.parametrize("steps", [0, 2])
def test_weights_loaded_after_finish_are_not_amplified_as_an_update(steps):
    model, best = network(), network()
    nn.init.ones_(best[0].weight)
    opt = fp.LocalOptimizer(model, fp.DiLoCo(lr=0.0, local_steps=2))
    train(model, opt, DATA, 2)
    opt.finish()
    model.load_state_dict(best.state_dict())
    train(model, opt, DATA, steps)
    opt.finish()
    assert_same(model, best, 0)


def test_a_buffer_that_starts_infinite_takes_its_first_value():
    model = network()
    model.register_buffer("least", torch.tensor([torch.inf, torch.inf], dtype=torch.float64))
    opt = fp.LocalOptimizer(model, ADAMW)
    model.least[0] = -2.5
    train(model, opt, DATA, 3)
    assert opt.rounds == 1 and model.least.tolist() == [-2.5, torch.inf]


def test_hessian_products_pass_through_attention_and_leave_no_graph():
    model = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    opt = fp.LocalOptimizer(model, fp.SAVIC(lr=1e-3, scaling="oasis", scope="local", local_steps=4))
    x = DATA[0].float().view(2, 8, 4)

    def closure():
        return (model(x) - x.flip(2)).square().mean()

    losses = []
    for _ in range(6):
        losses.append(opt.step(closure).item())
        with torch.autocast("cpu"):
            closure().backward()
        opt.zero_grad()
    assert losses[-1] < losses[0]
    assert not any(
        getattr(entry, "requires_grad", 0) for entry in opt.state_dict()["rounds"]["work"].values()
    )


def test_a_bf16_model_keeps_steps_that_it_cannot_show():
    model = nn.ParameterList([torch.ones(1, dtype=torch.bfloat16)])
    opt = fp.LocalOptimizer(model, fp.FedAvg(lr=0.001, local_steps=7))
    (-model[0]).backward()
    opt.step()
    assert model[0].item() == 1 and opt.state_dict()["rounds"]["y"].item() == pytest.approx(1.001)
    for _ in range(249):
        opt.step()
    assert model[0].dtype == torch.bfloat16 and model[0].item() == 1.25
    model.load_state_dict({"0": torch.tensor([-2.0])})
    opt.step()
    assert opt.state_dict()["rounds"]["y"].item() == pytest.approx(-1.999)


def test_frozen_tied_sparse_and_strided_parameters(tmp_path):
    own = nn.ModuleList(
        [nn.Embedding(5, 3, sparse=True), nn.Conv2d(3, 3, 2), nn.Linear(3, 3), nn.Linear(3, 3)]
    )
    own.double().to(memory_format=torch.channels_last)
    own[2].bias.requires_grad_(False)
    own[3].weight = own[2].weight
    other, frozen = copy.deepcopy(own), own[2].bias.clone()
    method = fp.FedAvg(lr=0.1, local_steps=2)
    for model, opt in (
        (own, fp.LocalOptimizer(own, method)),
        (other, torch.optim.SGD(other.parameters(), 0.1)),
    ):
        for step in range(5):
            image = model[0](torch.tensor([[0, 1], [1, 4]])).permute(2, 0, 1)
            model[3](model[2](model[1](image).flatten())).square().mean().backward()
            opt.step()
            opt.zero_grad()
            if step == 2:
                model[3].bias.data = model[3].bias.data.clamp(-0.01, 0.01)
    assert_same(own, other)
    assert torch.equal(own[2].bias, frozen)
    assert own[1].weight.is_contiguous(memory_format=torch.channels_last)
    safetensors.torch.save_model(own[2], tmp_path / "layer.safetensors")
    assert torch.equal(safetensors.torch.load_file(tmp_path / "layer.safetensors")["weight"], own[2].weight)


def test_a_checkpoint_restores_generators_and_refuses_another_run(tmp_path):
    def run(steps, method=ADAMW, folder=tmp_path):
        model, generator = network().bfloat16(), torch.Generator().manual_seed(0)
        opt = fp.LocalOptimizer(model, method)
        checkpoint = opt.checkpoint(folder, generator=generator)
        while opt.steps < steps:
            train(model, opt, (torch.randn(16, 4, generator=generator).bfloat16(), DATA[1]), 1)
        checkpoint.save()
        return opt.state_dict()["rounds"]["y"]

    run(4)
    assert torch.equal(run(8), run(8, folder=tmp_path / "straight"))
    with pytest.raises(fp.InputError, match=r"method\.lr was 0\.01"):
        run(8, fp.DiLoCo(lr=0.5))


def step_with(method, closure=None, prepare=lambda model, opt: None):
    model = network()
    model[0].bias.requires_grad_(False)
    opt = fp.LocalOptimizer(model, method)
    prepare(model, opt)
    loss_of(model).backward()
    opt.step(closure and (lambda: closure(loss_of(model))))


def resize_a_buffer():
    model = nn.BatchNorm1d(2)
    opt = fp.LocalOptimizer(model, ADAMW)
    model.running_mean = torch.zeros(3)
    opt.finish()


def turn_a_complex_buffer():
    model = network()
    model.register_buffer("turn", torch.ones(2, dtype=torch.complex64))
    opt = fp.LocalOptimizer(model, ADAMW)
    model.turn *= 1j
    opt.finish()


def state_of(method):
    return fp.LocalOptimizer(network(), method).state_dict()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: fp.LocalOptimizer(network().parameters(), ADAMW), "takes the model itself"),
        (lambda: fp.LocalOptimizer(nn.LazyLinear(2), ADAMW), "weight has no shape yet"),
        (resize_a_buffer, "running_mean changed its shape"),
        (turn_a_complex_buffer, "turn is complex"),
        (lambda: fp.LocalOptimizer(network(), fp.FedGD(lr=0.1)), "local steps"),
        (lambda: fp.LocalOptimizer(network(), fp.FedAvg(local_epochs=1)), "not local_epochs"),
        (lambda: fp.LocalOptimizer(network(), ADAMW, weight=-1), "weight must be"),
        (lambda: fp.LocalOptimizer(network(), ADAMW, weight=0), "weight 0"),
        (lambda: fp.LocalOptimizer(network(), ADAMW, uplink=8), "uplink must be"),
        (lambda: fp.LocalOptimizer(network(), ADAMW, params=network().parameters()), "not a parameter of"),
        (lambda: fp.LocalOptimizer(network(), ADAMW, params=[{"params": [], "betas": 0}]), "not betas"),
        (lambda: fp.LocalOptimizer(network(), ADAMW).add_param_group({"params": []}), "fixed at"),
        (lambda: fp.LocalOptimizer(network(), ADAMW).load_state_dict(state_of(fp.SAVIC())), "another model"),
        (lambda: step_with(fp.SAVIC(statistic="fresh-mean")), r"step\(closure\)"),
        (lambda: step_with(fp.SAVIC(scaling="oasis"), lambda loss: (loss.backward(), loss)[1]), "backward"),
        (lambda: step_with(ADAMW, prepare=lambda model, opt: model.requires_grad_()), "unfrozen"),
        (lambda: step_with(ADAMW, prepare=lambda model, opt: model[0].requires_grad_(False)), "was frozen"),
        (
            lambda: step_with(
                fp.FedAvg(lr=lambda round: 0.1),
                prepare=lambda _, opt: torch.optim.lr_scheduler.StepLR(opt, 1),
            ),
            "Use one of them",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(fp.InputError, match=message):
        mistake()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("method", "uplink"),
    [
        (fp.SAVIC(lr=0.01, local_steps=3, batch_size=None), fp.Quantize(8)),
        (fp.SAVIC(lr=0.003, scaling="oasis", local_steps=3, batch_size=None), None),
        (fp.DiLoCo(lr=0.01, local_steps=3, batch_size=None, aggregate=fp.Median()), None),
    ],
)
def test_one_rank_with_nccl_matches_the_simulator(tmp_path, method, uplink):
    expected = fp.simulate(network(norm=True), [DATA], method, rounds=3, uplink=uplink, device="cpu").model
    dist.init_process_group("nccl", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        for steps in (4, 5):
            model = network(norm=True).cuda()
            opt = fp.LocalOptimizer(model, method, uplink=uplink, timeout=60)
            checkpoint = opt.checkpoint(tmp_path / "saves")
            train(model, opt, [part.cuda() for part in DATA], steps)
            checkpoint.save()
        opt.finish()
    finally:
        dist.destroy_process_group()
    assert_same(model.cpu(), expected, 1e-9)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:RNN module weights")
def test_a_recurrent_model_trains_on_a_gpu_under_fp16():
    model = nn.ModuleList([nn.Linear(4, 7), nn.GRU(7, 8), nn.Linear(8, 3)]).cuda()
    opt, scaler = fp.LocalOptimizer(model, fp.SAVIC(lr=0.01, local_steps=5)), torch.amp.GradScaler("cuda")
    losses = []
    for _ in range(60):
        with torch.autocast("cuda"):
            loss = cross_entropy(model[2](model[1](model[0](DATA[0].float().cuda()))[0]), DATA[1].cuda())
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0] and not opt.dropped


class Centred(fp.methods.Momentum):
    def step(self, work, step):
        step.direction -= step.direction.mean()
        super().step(work, step)


class Doubled(fp.methods.Momentum):
    entrywise = True

    def step(self, work, step):
        step.direction.mul_(2)
        super().step(work, step)


class DoubledMomentum(fp.FedAvg):
    def parts(self):
        return [Doubled(0.9)]


class CentredMomentum(fp.FedAvg):
    def parts(self):
        return [Centred(0.9)]


@pytest.mark.parametrize(
    ("method", "sliced"),
    [
        (fp.FedAvg(local_steps=3), True),
        (ADAMW, True),
        (fp.SAVIC(local_steps=3, weight_decay=0.1, correct_drift=True), True),
        (fp.FedProx(local_steps=3, momentum=0.5), True),
        (fp.FedAvg(local_steps=3, clip=0.01), False),
        (fp.SAVIC(local_steps=3, scope="local", relative_floor=0.5), False),
        (DoubledMomentum(local_steps=3), True),
        (CentredMomentum(local_steps=3), False),
    ],
)
def test_steps_in_slices_are_the_whole_steps(method, sliced, monkeypatch):
    models, cuts, cut = (network(), network()), [], slices.Slices.cut
    monkeypatch.setattr(slices.Slices, "cut", lambda *arguments: cuts.append(1) or cut(*arguments))
    for model in models:
        opt = fp.LocalOptimizer(model, method, params=groups(model))
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 10)
        for step in range(8):
            loss_of(model).backward()
            if step == 4:
                model[0].bias.grad = None
            before = model[0].weight.grad.clone()
            opt.step()
            assert torch.equal(model[0].weight.grad, before)
            opt.zero_grad()
            scheduler.step()
        monkeypatch.setattr(slices, "_ENTRIES_PER_THREAD", 5)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert len(cuts) == 7 * sliced
    assert_same(*models)
