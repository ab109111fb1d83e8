"""Secure sums on Flower, the federated learning framework. It needs the `flower` extra.

There are two uses. For training, `SecureStrategy` on the server and `secure_mod` on each node replace FedAvg's
averaging with a secure sum. For analyses, `FlowerTransport` carries a study's messages in place of a shared folder.
"""

import os

from securefed.errors import StudyError

# Flower reads these when it is imported. They keep it from contacting outside hosts from a hospital's machine.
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
