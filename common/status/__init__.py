"""How a job is going, for anyone who looks from outside. Nothing here imports torch, so that a look is quick."""

from .bulletin import News, WorkerNews
from .describe import describe
from .posting import note_error, posting, reporting, retire
from .state import Status, status_of

__all__ = ["News", "Status", "WorkerNews", "describe", "note_error", "posting", "reporting", "retire", "status_of"]
