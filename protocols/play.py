"""Run one secure sum, and print every message as its recipient reads it: python protocols/play.py BACKEND"""

import sys

import securefed as sf
from securefed.protocol import messages
from securefed.protocol.envelopes import split
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.question import Question

INPUTS = {"north": [1.5, -2], "south": [0.25, 40], "west": [100, 0]}


def play(backend: str) -> None:
    keys = {name: sf.PrivateKeys.generate(name) for name in [*INPUTS, "hub"]}
    if sf.load_backend(backend).holders == "key holder":
        keys["vault"] = sf.PrivateKeys.generate("vault", backend)
    public = {name: private.public for name, private in keys.items()}
    study = sf.Study(
        [public[site] for site in INPUTS],
        public["hub"],
        public.get("vault"),
        backend=backend,
        statistics={"values": sf.Encoding(bound=100, resolution=0.25)},
    )
    coordinator = sf.Coordinator(study, keys["hub"])
    parties = {site: sf.Site(study, keys[site]) for site in INPUTS}
    if "vault" in keys:
        parties["vault"] = sf.KeyHolder(study, keys["vault"])
    for site, values in INPUTS.items():
        parties[site].offer(values)

    def show(message: bytes) -> bytes:
        for position, envelope in enumerate(split(study, message)):
            # Only this script has every key, and so can show what each recipient reads.
            body = Mailbox(study, keys[envelope.recipient]).open(envelope, messages.BODIES[envelope.kind])
            fields = "  ".join(f"{name}={brief(getattr(body, name))}" for name in body.__struct_fields__)
            route = f"{envelope.kind.name} {envelope.sender} -> {envelope.recipient}"
            if position > 0:  # this envelope is relayed behind the first
                route = "  + " + route
            print(f"{route:26}{len(envelope.data):6} bytes  {fields}")
        return message

    requests = coordinator.ask(like=[0, 0])
    while requests:
        for name, request in requests.items():
            coordinator.receive(show(parties[name].receive(show(request))))
        requests = coordinator.advance()
        print()
    print(f"total: {coordinator.total.value.tolist()}")


def brief(field: object) -> str:
    """Shorten a field of a message for printing."""
    if isinstance(field, Question):
        return f"{field.statistic}#{field.number}"
    if isinstance(field, list | tuple):
        return ",".join(map(brief, field))
    if isinstance(field, bytes | memoryview):
        if len(field) > 16:
            return field[:16].hex() + "..."
        return field.hex() or "-"
    return str(field)


if __name__ == "__main__":
    try:
        play(sys.argv[1] if len(sys.argv) > 1 else "shamir")
    except sf.SecureFedError as error:
        sys.exit(str(error))
