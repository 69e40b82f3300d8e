"""The public Python interface: a function for each command, with its settings and its result."""

from .cli.demo import demo
from .cli.doctor import Diagnosis, doctor
from .common.cache import FeatureCache
from .common.errors import UserError
from .common.inspection import CacheSummary, inspect
from .extract.extraction import extract
from .extract.regeneration import Regenerated, regenerate
from .extract.settings import ExtractSettings, RegenerateSettings
from .train.evaluation import Evaluation, evaluate
from .train.exporting import Exported, export
from .train.settings import EvalSettings, TrainSettings
from .train.training import Trained, train

__all__ = [
    "CacheSummary",
    "Diagnosis",
    "EvalSettings",
    "Evaluation",
    "Exported",
    "ExtractSettings",
    "FeatureCache",
    "RegenerateSettings",
    "Regenerated",
    "TrainSettings",
    "Trained",
    "UserError",
    "demo",
    "doctor",
    "evaluate",
    "export",
    "extract",
    "inspect",
    "regenerate",
    "train",
]
