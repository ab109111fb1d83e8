"""A Flower Grid whose nodes are called in this process, so that only their own work is measured."""

import copy
import uuid

import securefed.flower  # noqa: F401  (turns Flower's telemetry off before it is imported)

# isort: split
from flwr.app import Context, RecordDict
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity


class Grid:
    def __init__(self, app, configs):
        self.app, self.replies, self.run = app, {}, Run.create_empty(1)
        self.contexts = {
            node: Context(1, node, config, RecordDict(), {}) for node, config in enumerate(configs, start=1)
        }
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 99

    def get_node_ids(self):
        return list(self.contexts)

    def push_messages(self, messages):
        for message in map(copy.deepcopy, messages):
            message.metadata.__dict__["_message_id"] = uuid.uuid4().hex
            self.replies[message.metadata.message_id] = self.app(message, self.contexts[message.metadata.dst_node_id])
            yield message.metadata.message_id

    def pull_messages(self, message_ids):
        return [self.replies[message_id] for message_id in message_ids]

    def send_and_receive(self, messages, timeout=None):
        return self.pull_messages(list(self.push_messages(messages)))
