"""FedAvg in FedJAX, for dense layers with ReLU between them."""

import jax
import numpy as np
import torch
from torch import nn

from benchmarks.job import Job, Outcome, timed_rounds

jax.tree_map = jax.tree.map  # FedJAX still uses this name, which JAX removed.

import fedjax  # noqa: E402
from fedjax.algorithms import fed_avg  # noqa: E402


def _row_losses(
    layers: list[tuple[jax.Array, jax.Array]], batch: dict[str, jax.Array], _: jax.Array
) -> jax.Array:
    x = batch["x"]
    for weight, bias in layers[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    weight, bias = layers[-1]
    return fedjax.metrics.unreduced_cross_entropy_loss(batch["y"], x @ weight + bias)


def run(job: Job, rounds: int) -> Outcome:
    dense = [layer for layer in job.model.modules() if isinstance(layer, nn.Linear)]
    data = fedjax.InMemoryFederatedData(
        {
            b"%06d" % number: {"x": x.flatten(1).float().numpy(), "y": y.int().numpy()}
            for number, (x, y) in enumerate(job.clients)
        }
    )
    cohort = job.participation.size if job.participation else len(job.clients)
    sampler = fedjax.client_samplers.UniformGetClientSampler(data, cohort, seed=0)
    batch_size = job.method.batch_size or len(job.clients[0][0])
    algorithm = fed_avg.federated_averaging(
        fedjax.grad(_row_losses),
        fedjax.optimizers.sgd(job.method.lr),
        fedjax.optimizers.sgd(1.0),
        fedjax.ShuffleRepeatBatchHParams(batch_size, num_epochs=job.method.local_epochs, seed=0),
    )
    weights = [(layer.weight.detach().T.numpy(), layer.bias.detach().numpy()) for layer in dense]
    state, seconds = algorithm.init(jax.tree.map(jax.numpy.float32, weights)), []
    for _ in timed_rounds(rounds, "cpu", seconds):
        state, _ = algorithm.apply(state, sampler.sample())
        jax.block_until_ready(state.params)
    for layer, (weight, bias) in zip(dense, state.params, strict=True):
        layer.load_state_dict(
            {"weight": torch.tensor(np.array(weight).T), "bias": torch.tensor(np.array(bias))}
        )
    return Outcome(job.model, seconds)
