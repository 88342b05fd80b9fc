"""A run with the user's own model, loss and schedule. The folders of stored formats rest on this code."""

import torch
from torch import nn

import fedpoint as fp


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))
        self.register_buffer("shift", torch.tensor([0.5, 0.0, -0.5]))

    def forward(self, x):
        return self.layers(x + self.shift if x.sum() > 0 else x)


def loss(output, target):
    return nn.functional.cross_entropy(output, target, label_smoothing=0.1)


def simulation(rounds, checkpoint=None, local_steps=2):
    model = Branching().double()
    nn.utils.vector_to_parameters((torch.arange(34).double() * 7 % 11 - 5) / 8, model.parameters())
    x = (torch.arange(72).double().view(3, 8, 3) * 5 % 13 - 6) / 4
    clients = [(rows, (rows[:, 0] > 0).long()) for rows in x]
    method = fp.FedAvg(lr=lambda round: 0.5 / (1 + round), local_steps=local_steps, batch_size=4)
    return fp.Simulation(
        model, clients, method, rounds=rounds, loss=loss, checkpoint=checkpoint, device="cpu"
    )
