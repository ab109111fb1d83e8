"""A Flower app that trains a small convolutional network. The lines marked `secure` are all that securefed changes.

It runs as it is under Flower's simulation engine, as a rehearsal. In a deployment, each node's config gives the paths
`securefed-study` and `securefed-key`, and the `seed` of its made-up images. The run config then gives the server's two
paths, `study` and `key`. Make the study with `securefed study ... --models --min-sites N`.
"""

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn

from securefed.flower import SecureStrategy, secure_mod  # secure

client = ClientApp(mods=[secure_mod])  # secure
server = ServerApp()


def network():
    torch.manual_seed(0)
    convolution = nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*convolution, nn.Flatten(), nn.Linear(16 * 8 * 8, 512), nn.ReLU(), nn.Linear(512, 10))


def images(seed, count):
    """Make up labelled images: ten patterns under heavy noise, in proportions that differ from seed to seed."""
    patterns = torch.randn(10, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    own = torch.Generator().manual_seed(1 + seed)
    labels = torch.multinomial(torch.rand(10, generator=own) + 0.2, count, replacement=True, generator=own)
    return patterns[labels] + 4 * torch.randn(count, 1, 16, 16, generator=own), labels


@client.train()
def train(message, context):
    net, seed = network(), context.node_config.get("seed", context.node_config.get("partition-id"))
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    inputs, labels = images(seed, 1500 + 500 * seed)
    optimiser = torch.optim.SGD(net.parameters(), lr=0.02, momentum=0.9)
    for batch in torch.arange(len(labels)).split(50):
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(net(inputs[batch]), labels[batch])
        loss.backward()
        optimiser.step()
    metrics = MetricRecord({"num-examples": len(labels), "loss": loss.item()})
    return Message(RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics}), reply_to=message)


def evaluate(number, arrays):
    net = network().eval()
    net.load_state_dict(arrays.to_torch_state_dict())
    inputs, labels = images(100, 5000)
    with torch.no_grad():
        accuracy = (net(inputs).argmax(1) == labels).float().mean().item()
    print(f"round {number}: accuracy {accuracy:.4f}", flush=True)
    return MetricRecord({"accuracy": accuracy})


@server.main()
def main(grid, context):
    study, key = context.run_config.get("study"), context.run_config.get("key")  # secure
    strategy = FedAvg(fraction_evaluate=0)
    strategy = SecureStrategy(strategy, study, key, train_metrics=["loss"])  # secure
    strategy.start(grid, ArrayRecord(network().state_dict()), context.run_config["rounds"], evaluate_fn=evaluate)
