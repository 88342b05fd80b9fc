"""A user's script with no main guard, whose class and lambda exist only here. It ends by being killed."""

import os
import signal

import psutil
import torch

import fedpoint as fp

print("started", flush=True)
torch.set_num_threads(2)
torch.set_default_dtype(torch.float64)
torch.ones(1000, 1000).cumsum(0).sum()


class Net(torch.nn.Linear):
    def forward(self, x):
        assert not self.training or os.getpid() == PARENT or torch.get_num_threads() == 1
        return super().forward(x * torch.tensor(0.1))


PARENT = os.getpid()
model, x = Net(4, 1), torch.randn(40, 4)
clients = [(part, part.sum(1, keepdim=True)) for part in x.split([5, 20, 15])]
options = {"rounds": 1000, "loss": lambda output, target: (output - target).square().mean()}
alone = fp.simulate(model, clients, fp.FedAvg(local_steps=2), **options | {"rounds": 2})
simulation = fp.Simulation(model, clients, fp.FedAvg(local_steps=2), workers=2, **options)
for record in simulation:
    if record.round == 2:
        assert torch.get_num_threads() == 1
        assert (simulation.result().model.weight - alone.model.weight).abs().max() < 1e-10
        (worker,) = psutil.Process().children()
        print("The workers met in", worker.cmdline()[-4], flush=True)
        os.kill(PARENT, signal.SIGKILL)
