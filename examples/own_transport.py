"""Carry the parties' bytes over a transport of your own. Here each site is a process, reached by a pipe."""

from multiprocessing import Pipe, Process

import securefed as sf

COUNTS = {"north": [12, 30], "south": [7, 41], "east": [20, 8]}


def site(name, pipe):
    """Run one site: send its public key, receive the study, and then answer the coordinator's requests."""
    keys = sf.PrivateKeys.generate(name)  # the private half never leaves this process
    pipe.send_bytes(keys.public.to_json().encode())
    # Between institutions, compare study.fingerprint by another channel before going on.
    party = sf.Site(sf.Study.from_json(pipe.recv_bytes()), keys)
    party.offer(COUNTS[name])
    while message := pipe.recv_bytes():  # an empty message means that the work is done
        pipe.send_bytes(party.receive(message))


class Pipes:
    """A transport needs only one method, which delivers each party's request and returns the answers."""

    def __init__(self, pipes):
        self.pipes = pipes

    def exchange(self, requests):
        for name, message in requests.items():
            self.pipes[name].send_bytes(message)
        return [self.pipes[name].recv_bytes() for name in requests]


if __name__ == "__main__":
    pipes = {}
    for name in COUNTS:
        pipes[name], far_end = Pipe()
        Process(target=site, args=(name, far_end), daemon=True).start()
    keys = sf.PrivateKeys.generate("hub")
    study = sf.Study([sf.PublicKeys.from_json(pipe.recv_bytes()) for pipe in pipes.values()], keys.public)
    for pipe in pipes.values():
        pipe.send_bytes(study.to_json().encode())
    connection = sf.Connection(sf.Coordinator(study, keys), Pipes(pipes))
    total = connection.sum(like=[0, 0])  # `like` gives the shape of each site's input
    print(total.value)
    for pipe in pipes.values():
        pipe.send_bytes(b"")
