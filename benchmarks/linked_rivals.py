"""General libraries for secure computation, computing the moments of three linked tables up to order 4.

    python benchmarks/linked_rivals.py mpyc columns.npy

The file holds an array [site, column, row] of rows that are already matched. The result is printed as JSON. The times
leave out matching, the search for the graph, imports, connecting and compiling, all of which favours the rivals.

Both libraries compute on integers, so nothing is truncated. Each site inputs its rounded columns and their pairwise
products. Products across sites are multiplied securely. The moments are the sums and inner products of these monomials.
For 15 columns, only a fifth of the inner products are distinct. MPyC is quickest if it computes just those. SPU is
quickest if it computes the whole Gram matrix in one product. Each library gets the form that suits it.

SPU pins a NumPy that securefed cannot use. So this file imports only NumPy and the rival, and runs in either's
environment.
"""

import asyncio
import json
import multiprocessing
import re
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import combinations, combinations_with_replacement, product
from pathlib import Path

import numpy as np

SITES = 3
LOOPBACK = "127.0.0.1"
BLOCK_ROWS = 2000
# The bits of a moment with its sign. 105 is the width of securefed's ring, so rounding is as fine as securefed's.
MOMENT_BITS = {"mpyc": 105, "spu128": 105, "spu64": 64}


def standardised(columns):
    return (columns - columns.mean(axis=-1, keepdims=True)) / columns.std(axis=-1, keepdims=True)


def rounded(columns, bits):
    """Return the standardised columns as integers, and the power of two by which each column was multiplied.

    By Hölder's inequality, no moment exceeds the fourth power of the largest 4-norm. That is kept within `bits`.
    """
    columns = standardised(columns)
    largest_norm = 2 ** ((bits - 1) / 4 - 0.1)
    scales = 2 ** np.floor(np.log2(largest_norm / np.linalg.norm(columns, 4, axis=-1, keepdims=True)))
    return np.rint(columns * scales).astype(np.int64), scales


def moment_factors(columns):
    """The four factors of each moment, in the order of the results. Columns count from 1, and 0 is the constant 1."""
    return sorted(combinations_with_replacement(range(columns + 1), 4), key=lambda factors: factors[1])[1:]


def own_monomials(integers):
    """What a site inputs: its columns, and then their pairwise products."""
    first, second = np.triu_indices(len(integers))
    return np.concatenate([integers, integers[first] * integers[second]])


def secure_moments(inputs, width, arrays, whole_gram):
    """The circuit. `inputs` has each site's secret `own_monomials`, and `arrays` is the library's NumPy."""
    held = [range(1 + site * width, 1 + (site + 1) * width) for site in range(SITES)]
    monomials = {}
    for columns, own in zip(held, inputs, strict=True):
        pairs = [*product([0], columns), *combinations_with_replacement(columns, 2)]
        monomials |= {pair: own[index] for index, pair in enumerate(pairs)}
    for first, second in combinations(range(SITES), 2):
        products = inputs[first][:width].reshape(width, 1, -1) * inputs[second][:width].reshape(1, width, -1)
        products = products.reshape(width * width, -1)
        monomials |= {pair: products[index] for index, pair in enumerate(product(held[first], held[second]))}

    pairs = sorted(monomials)
    stacked = arrays.stack([monomials[pair] for pair in pairs])
    moments = [stacked.sum(axis=1)]  # of orders 1 and 2
    gram = stacked @ stacked.T if whole_gram else None
    # The moment with factors i <= j <= k <= l is the inner product of the monomials (i, j) and (k, l).
    for j in range(1, SITES * width + 1):
        ending_at_j = [pairs.index((i, j)) for i in range(j + 1)]
        starting_from_j = slice(pairs.index((j, j)), None)
        if whole_gram:
            moments += [gram[row, starting_from_j] for row in ending_at_j]
        else:
            left = arrays.stack([stacked[row] for row in ending_at_j])
            moments.append((left @ stacked[starting_from_j].T).reshape(-1))
    return arrays.concatenate(moments)


def in_blocks(monomials):
    return [monomials[:, start : start + BLOCK_ROWS] for start in range(0, monomials.shape[1], BLOCK_ROWS)]


def mpyc(columns, bits):
    """Three processes that talk over loopback, with Shamir shares of threshold 1 and no encryption."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(SITES)]
        ports = [listener.getsockname()[1] for listener in listeners]
    # If a party fails, leaving the pool ends the other two, which would otherwise wait for ever.
    with multiprocessing.get_context("spawn").Pool(SITES) as pool:
        parties = list(pool.imap_unordered(partial(_mpyc_party, ports, bits), enumerate(columns)))
    return {
        "moments": parties[0]["moments"],
        "wall s": max(party["wall s"] for party in parties),
        "CPU s": sum(party["CPU s"] for party in parties),
        "MB sent": sum(party["bytes"] for party in parties) / 1e6,
    }


def _mpyc_party(ports, bits, site):
    index, columns = site
    # MPyC reads the command line when it is imported.
    sys.argv[1:] = ["--no-log", f"-I{index}", *(f"-P{LOOPBACK}:{port}" for port in ports)]
    from mpyc.gmpy import prev_prime
    from mpyc.runtime import mpc

    # A bare field is narrower than that of `SecInt`, which leaves room for comparisons.
    secure = mpc.SecFld(int(prev_prime(2**bits)), signed=True)

    async def compute():
        # MPyC would listen on every interface, and has no option to name one.
        loop = asyncio.get_running_loop()
        loop.create_server = partial(loop.create_server, host=LOOPBACK)
        await mpc.start()
        cpu, wall = time.process_time(), time.perf_counter()
        total = 0
        for block in in_blocks(own_monomials(rounded(columns, bits)[0])):
            inputs = mpc.input(secure.array(block.astype(object)))
            total = total + secure_moments(inputs, len(columns), np, whole_gram=False)
            await mpc.gather(total)  # so that only one block is in memory
        moments = await mpc.output(total)
        measured = {
            "CPU s": time.process_time() - cpu,
            "wall s": time.perf_counter() - wall,
            "bytes": sum(peer.protocol.nbytes_sent for peer in mpc.parties if peer.pid != index),
            "moments": [int(moment) for moment in moments.signed_()],
        }
        await mpc.shutdown()
        return measured

    return mpc.run(compute())


def spu(columns, bits):
    """ABY3 in SPU's simulator, whose three parties are threads that use no network.

    The simulator hands out the inputs' shares without messages, and counts the first party's messages only. So the
    traffic is an estimate, three times that count, and it leaves out the inputs.
    """
    import jax
    from spu import libspu
    from spu.utils import frontend, simulation

    jax.config.update("jax_enable_x64", True)
    is_wide, low_bits = bits > 64, 52
    field = libspu.FieldType.FM128 if is_wide else libspu.FieldType.FM64
    config = libspu.RuntimeConfig(protocol=libspu.ProtocolKind.ABY3, field=field)
    config.max_concurrency = 1  # one thread for each party, as the other contestants have
    config.enable_pphlo_profile = True  # logs the bytes sent

    def site_inputs():
        return [own_monomials(rounded(own, bits)[0]) for own in columns]

    def circuit(*inputs):
        blocks = zip(*map(in_blocks, inputs), strict=True)
        total = sum(secure_moments(block, columns.shape[1], jax.numpy, whole_gram=True) for block in blocks)
        if not is_wide:
            return [total]
        # SPU returns at most 64 bits of an integer, so a wide moment comes out in two parts.
        return [total & (2**low_bits - 1), total >> low_bits]

    executable, _ = frontend.compile(
        frontend.Kind.JAX,
        circuit,
        site_inputs(),
        {},
        [f"site{site}" for site in range(SITES)],
        [libspu.Visibility.VIS_SECRET] * SITES,
        lambda parts: [f"part{part}" for part in range(len(parts))],
    )
    with tempfile.TemporaryDirectory() as folder:
        log, options = Path(folder, "spu.log"), libspu.logging.LogOptions()
        options.enable_console_logger, options.system_log_path = False, str(log)
        libspu.logging.setup_logging(options)
        cpu, wall = time.process_time(), time.perf_counter()
        parts = simulation.Simulator(SITES, config)(executable, *site_inputs())
        times = {"CPU s": time.process_time() - cpu, "wall s": time.perf_counter() - wall}
        sent = int(re.search(r"total send bytes (\d+)", log.read_text())[1])
    moments = sum(part.astype(object) << (low_bits * place) for place, part in enumerate(parts))
    return {"moments": moments.tolist(), **times, "MB sent": SITES * sent / 1e6}


RIVALS = {"mpyc": mpyc, "spu128": spu, "spu64": spu}

if __name__ == "__main__":
    name, path = sys.argv[1:]
    try:
        measured = RIVALS[name](np.load(path), MOMENT_BITS[name])
    except ModuleNotFoundError as missing:
        measured = {"note": f"skipped: {name} needs {missing.name}, which is not installed"}
    print(json.dumps(measured))
