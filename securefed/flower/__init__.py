"""Secure sums on Flower. Install the `flower` extra."""

import os

from securefed.errors import StudyError

# Flower reads these when it is imported. A hospital's machine should call no one unasked.
for _name, _value in {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}.items():
    os.environ.setdefault(_name, _value)

try:
    from securefed.flower.mod import secure_mod
    from securefed.flower.strategy import SecureFedAvg, SecureStrategy
    from securefed.flower.transport import FlowerTransport
except ModuleNotFoundError as error:
    if error.name != "flwr":
        raise
    raise StudyError('Flower is not installed; in the securefed checkout, run: pip install ".[flower]"') from None

__all__ = ["FlowerTransport", "SecureFedAvg", "SecureStrategy", "secure_mod"]
