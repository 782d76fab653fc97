"""Refusing a setting with one message."""

import math

from nanochat_jax.errors import UserError


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_at_least(least: float, section: str, config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if value is not None and not least <= value < math.inf:
            raise UserError(f"{section}{name} must be {least} or more, not {value}.")
