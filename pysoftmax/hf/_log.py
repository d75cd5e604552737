"""The one line that says what was left to transformers."""

import torch
import transformers

_logger = transformers.logging.get_logger("transformers.pysoftmax")


def log_once(line: str) -> None:
    if not torch.compiler.is_compiling():  # A graph can't hold a log line.
        _logger.warning_once(line)


def left_to_stock(what: str) -> None:
    log_once(f"pysoftmax leaves to transformers' own code: {what}.")
