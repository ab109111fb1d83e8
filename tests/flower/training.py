"""Runs of training on a Grid in this process, whose nodes can fail as Flower's do."""

import copy
import uuid

import numpy as np
from flwr.app import Array, ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from benchmarks.flower_grid import Grid
from securefed.flower import SecureFedAvg, SecureStrategy, secure_mod
from tests.support import Deployment


class FailingGrid(Grid):
    """`fault(site, message)` may return "lose", "drop" (Flower does not take it), or the code of an error."""

    def __init__(self, app, configs):
        super().__init__(app, configs)
        self.offline, self.fault, self.delivered, self.apps = set(), lambda site, message: None, [], {}

    def get_node_ids(self):
        return [node for node, context in self.contexts.items() if context.node_config["site"] not in self.offline]

    def push_messages(self, messages):
        names = []
        for message in map(copy.deepcopy, messages):
            context = self.contexts[message.metadata.dst_node_id]
            site = context.node_config["site"]
            if (fault := self.fault(site, message)) == "drop":
                return []
            message.metadata.__dict__["_message_id"] = name = uuid.uuid4().hex
            names.append(name)
            self.delivered.append((site, copy.deepcopy(message.content)))
            try:
                if fault is None:
                    self.replies[name] = self.apps.get(site, self.app)(message, context)
                elif fault != "lose":
                    self.replies[name] = Message(Error(fault, "patient-4711"), reply_to=message)
            except Exception as error:
                self.replies[name] = Message(Error(2, repr(error)), reply_to=message)
        return names

    def pull_messages(self, message_ids):
        return [self.replies[name] for name in message_ids if name in self.replies]


def arrays(**named):
    return ArrayRecord({name: Array(np.asarray(value)) for name, value in named.items()})


def round_of(message):
    return message.content["config"]["server-round"] if "config" in message.content else None


def usual(site, number, w):
    return {"w": w / 2 + site}, {"num-examples": 10 + site, "loss": site / number}


def app_of(step, mods=(secure_mod,)):
    """`step(site, round, w)` gives arrays, metrics, and perhaps more records."""
    app = ClientApp(mods=list(mods))

    def handle(message, context):
        new, metrics, *more = step(
            context.node_config["site"], round_of(message), message.content["arrays"]["w"].numpy()
        )
        records = {"arrays": arrays(**new), "metrics": MetricRecord(metrics), **(more[0] if more else {})}
        return Message(RecordDict(records), reply_to=message)

    app.train()(handle)
    app.evaluate()(handle)
    return app


def plain(strategy, step=usual, first=None, sites=4, rounds=3):
    grid = FailingGrid(app_of(step, []), [{"site": site} for site in range(sites)])
    return strategy.start(grid, arrays(**first or {"w": [1.0, -2.0]}), num_rounds=rounds)


class Training:
    def __init__(self, root, step=usual, sites=4, backend="secagg", **settings):
        self.federation = federation = Deployment(root, backend, "abcdef"[:sites], values=True, **settings)
        configs = [
            {
                "site": site,
                "securefed-study": str(federation.file(name, "json")),
                "securefed-key": str(federation.file(name, "key")),
            }
            for site, name in enumerate(federation.others)
        ]
        self.grid = FailingGrid(app_of(step), configs)

    def run(self, inner=None, first=None, rounds=3, **options):
        own, options = (self.federation.study, self.federation.keys["hub"]), {"timeout": 0.3, "grace": 0} | options
        self.strategy = SecureFedAvg(*own, **options) if inner is None else SecureStrategy(inner, *own, **options)
        return self.strategy.start(self.grid, arrays(**first or {"w": [1.0, -2.0]}), num_rounds=rounds)

    @property
    def cohorts(self):
        return {number: "".join(sites) for number, sites in self.strategy.contributors.items()}
