"""Federated optimization for any PyTorch model.

Names load on first use, so that the command line starts without PyTorch.
"""

from fedpoint.version import __version__ as __version__
lazy from fedpoint import flower as flower
lazy from fedpoint import methods as methods
lazy from fedpoint import operators as operators
lazy from fedpoint import tabular as tabular
lazy from fedpoint.comparison import Comparison as Comparison
lazy from fedpoint.comparison import compare as compare
lazy from fedpoint.conditions.compression import Quantize as Quantize
lazy from fedpoint.conditions.compression import RandK as RandK
lazy from fedpoint.conditions.compression import Round as Round
lazy from fedpoint.conditions.compression import TopK as TopK
lazy from fedpoint.conditions.noise import Gaussian as Gaussian
lazy from fedpoint.conditions.noise import StudentT as StudentT
lazy from fedpoint.conditions.noise import Uniform as Uniform
lazy from fedpoint.conditions.noise import Weibull as Weibull
lazy from fedpoint.conditions.participation import Bernoulli as Bernoulli
lazy from fedpoint.conditions.participation import Buffered as Buffered
lazy from fedpoint.conditions.participation import Cohort as Cohort
lazy from fedpoint.conditions.participation import Trace as Trace
lazy from fedpoint.data import datasets as datasets
lazy from fedpoint.data.partition import IID as IID
lazy from fedpoint.data.partition import Dirichlet as Dirichlet
lazy from fedpoint.data.partition import MainClass as MainClass
lazy from fedpoint.data.partition import Shards as Shards
lazy from fedpoint.data.partition import partition as partition
lazy from fedpoint.diagnostics import gradient_noise as gradient_noise
lazy from fedpoint.engines.distributed.optimizer import LocalOptimizer as LocalOptimizer
lazy from fedpoint.engines.iteration import iterate as iterate
lazy from fedpoint.engines.simulator.evaluation import TrainingLoss as TrainingLoss
lazy from fedpoint.engines.simulator.simulation import Simulation as Simulation
lazy from fedpoint.engines.simulator.simulation import simulate as simulate
lazy from fedpoint.errors import InputError as InputError
lazy from fedpoint.errors import NoGuarantee as NoGuarantee
lazy from fedpoint.methods.aggregators import ClippedMean as ClippedMean
lazy from fedpoint.methods.aggregators import Mean as Mean
lazy from fedpoint.methods.aggregators import Median as Median
lazy from fedpoint.methods.aggregators import TrimmedMean as TrimmedMean
lazy from fedpoint.methods.auto import Auto as Auto
lazy from fedpoint.methods.fedgd import FedGD as FedGD
lazy from fedpoint.methods.lbfgs import LBFGS as LBFGS
lazy from fedpoint.methods.outer import Nesterov as Nesterov
lazy from fedpoint.methods.recipes import DiLoCo as DiLoCo
lazy from fedpoint.methods.recipes import FedAdagrad as FedAdagrad
lazy from fedpoint.methods.recipes import FedAdam as FedAdam
lazy from fedpoint.methods.recipes import FedAvg as FedAvg
lazy from fedpoint.methods.recipes import FedProx as FedProx
lazy from fedpoint.methods.recipes import FedVARP as FedVARP
lazy from fedpoint.methods.recipes import FedYogi as FedYogi
lazy from fedpoint.methods.recipes import Scaffold as Scaffold
lazy from fedpoint.methods.savic import SAVIC as SAVIC
lazy from fedpoint.methods.zeroth_order import ZerothOrder as ZerothOrder
lazy from fedpoint.models.convex import Logistic as Logistic
lazy from fedpoint.models.convex import Ridge as Ridge
lazy from fedpoint.models.convex import Softmax as Softmax
lazy from fedpoint.models.reference import CNN as CNN
lazy from fedpoint.models.reference import MLP as MLP
lazy from fedpoint.models.reference import ResNet18 as ResNet18
lazy from fedpoint.results.folder import load as load
lazy from fedpoint.results.result import Result as Result
lazy from fedpoint.theory import bounds as bounds
lazy from fedpoint.theory.planning import plan as plan
lazy from fedpoint.theory.step_search import Unreachable as Unreachable
lazy from fedpoint.theory.subweibull import SubWeibull as SubWeibull

__all__ = [name for name in dir() if not name.startswith("_") and name != "version"]
