"""The exceptions that mlx_kimi raises for expected failures. Each message names the cause and the way out."""

TYPE_CHECKING = False  # as in `__init__.py`
if TYPE_CHECKING:
    from typing import Any


class Error(Exception):
    """The base class of every exception that mlx_kimi raises on purpose."""

    partial: "Any" = None  # the output so far, as `generate` or `batch_generate` would have returned it


class InputError(Error, ValueError):
    """An argument, a prompt or a message that cannot be used."""

    def __init__(self, *args: object, option: str | None = None) -> None:
        super().__init__(*args)
        self.option = option  # the name of the option at fault, by which the server names the request's field


class ContextError(InputError):
    """A prompt that is longer than the context."""

    tokens = 0  # how many the prompt has, or at least has if it was too long to be tokenized

    @classmethod
    def for_prompt(cls, size: str, tokens: int, context: int) -> "ContextError":
        error = cls(
            f"The prompt {size}, but the context is {context} tokens. "
            "Shorten it, or load the model with a larger context."
        )
        error.tokens = tokens
        return error


class CheckpointError(Error):
    """A model file that is missing, damaged or unreadable."""

    others: "tuple[CheckpointError, ...]" = ()  # further faults that the same check found


class UnsupportedError(Error):
    """A model or a machine that needs something mlx_kimi does not do."""


class DoesNotFitError(Error):
    """The model needs more memory than the budget allows."""


class DownloadError(Error):
    """A model could not be fetched from the Hub."""


class WriteError(Error):
    """A file could not be written: its drive is full, read-only or failing, or another process is writing there."""


class RankError(Error):
    """In a run across several Macs, one Mac has a different model or settings, has failed or is gone."""


class GPUError(Error):
    """macOS stopped work that was running on the GPU."""
