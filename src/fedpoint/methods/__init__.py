"""Update rules, and what it takes to write a new one. They know nothing of models, data or transport."""

from fedpoint.data.batches import Sampling
from fedpoint.methods.aggregators import Aggregator
from fedpoint.methods.local import LocalMethod
from fedpoint.methods.outer import AdaptiveServer, ServerPart
from fedpoint.methods.part import Part, Step, Work
from fedpoint.methods.protocol import Batch, Clients, Exchange, Method, Setting, State, Summary
from fedpoint.methods.scaling import LocalScaling, SharedScaling
from fedpoint.methods.steps import DecoupledDecay, DriftCorrection, Momentum, Proximal

__all__ = [
    "AdaptiveServer",
    "Aggregator",
    "Batch",
    "Clients",
    "DecoupledDecay",
    "DriftCorrection",
    "Exchange",
    "LocalMethod",
    "LocalScaling",
    "Method",
    "Momentum",
    "Part",
    "Proximal",
    "Sampling",
    "ServerPart",
    "Setting",
    "SharedScaling",
    "State",
    "Step",
    "Summary",
    "Work",
]
