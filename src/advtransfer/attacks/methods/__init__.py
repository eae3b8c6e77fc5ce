"""Methods: the algorithm of one outer step."""

from advtransfer.attacks.methods.apgd import Apgd
from advtransfer.attacks.methods.ascent import Ascent
from advtransfer.attacks.methods.function import Function
from advtransfer.attacks.methods.method import Method
from advtransfer.attacks.methods.multi_model import CommonWeakness, MetaGradient, MultiModelMethod, ReducedVariance
from advtransfer.attacks.methods.round_robin import RoundRobin
from advtransfer.attacks.methods.search import Search
from advtransfer.attacks.methods.square import Square

__all__ = [
    "Apgd",
    "Ascent",
    "CommonWeakness",
    "Function",
    "MetaGradient",
    "Method",
    "MultiModelMethod",
    "ReducedVariance",
    "RoundRobin",
    "Search",
    "Square",
]
