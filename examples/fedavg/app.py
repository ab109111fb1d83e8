"""A Flower app that fits a linear model by FedAvg. The lines marked `secure` are all that securefed changes.

It runs as it is under Flower's simulation engine, as a rehearsal. In a deployment, each node's config gives the paths
`securefed-study` and `securefed-key`, and the `seed` of its made-up data. The run config then gives the server's two
paths, `study` and `key`.
"""

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from securefed.flower import SecureFedAvg, secure_mod  # secure

TRUE_WEIGHTS = np.array([120.0, -35.5, 1e-4])

client = ClientApp(mods=[secure_mod])  # secure
server = ServerApp()


@client.train()
def train(message, context):
    seed = context.node_config.get("seed", context.node_config.get("partition-id"))
    generator = np.random.default_rng(seed)
    features = generator.normal(size=(250_000 + seed, 3))
    targets = features @ TRUE_WEIGHTS + generator.normal(size=len(features))
    weights = message.content["arrays"]["weights"].numpy()
    errors = features @ weights - targets
    arrays = ArrayRecord({"weights": Array(weights - 0.9 * features.T @ errors / len(features))})
    metrics = MetricRecord({"num-examples": len(features), "loss": float(np.mean(errors**2))})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@server.main()
def main(grid, context):
    study, key = context.run_config.get("study"), context.run_config.get("key")  # secure
    strategy = SecureFedAvg(study, key, train_metrics=["loss"])  # secure, in place of FedAvg()
    result = strategy.start(grid, ArrayRecord({"weights": Array(np.zeros(3))}), num_rounds=3)
    print("weights:", result.arrays["weights"].numpy())
