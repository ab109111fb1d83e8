"""Other libraries doing the same sum, and each backend's floor.

Each function does its set-up, and returns the work to be timed. That returns the total, or None for a floor, and the
bytes that all sites sent.
"""

import logging
import os
import sys

import numpy as np

SCALE = 2**32  # the fixed point of resolution=2**-32


def fixed_point(inputs):
    return np.rint(inputs * SCALE).astype(np.int64)


def mpyc(inputs, threshold=6):
    """Split, serialise, add and recombine with `thresha`, in a 72-bit field and with no encryption."""
    sys.argv[1:] = ["--no-log"]  # MPyC reads the command line when it is imported
    from mpyc import finfields, thresha

    field, sites = finfields.GF(finfields.find_prime_root(72)[0]), len(inputs)

    def work():
        sent, held = 0, [[0] * inputs.shape[1] for _ in range(sites)]
        for row in fixed_point(inputs).tolist():
            for holder, share in enumerate(
                thresha.random_split(field, [v % field.modulus for v in row], threshold - 1, sites)
            ):
                sent += len(data := field.to_bytes(share))
                held[holder] = [a + b for a, b in zip(held[holder], field.from_bytes(data), strict=True)]
        points = [(holder + 1, [value % field.modulus for value in held[holder]]) for holder in range(threshold)]
        return np.array([field(value).signed_() for value in thresha.recombine(field, points)]) / SCALE, sent

    return work


def phe(inputs):
    import phe

    public, private = phe.generate_paillier_keypair(n_length=3072)

    def work():
        encrypted = [[public.encrypt(value) for value in row] for row in inputs.tolist()]
        totals = [private.decrypt(sum(column[1:], column[0])) for column in zip(*encrypted, strict=True)]
        return np.array(totals), 768 * inputs.size

    return work


def heu(inputs):
    """ZPaillier, with two values in each plaintext."""
    from heu import numpy as hnp
    from heu import phe

    kit = hnp.setup(phe.SchemaType.ZPaillier, 3072)
    encoder = kit.batch_float_encoder(scale=SCALE)

    def work():
        total, sent = None, 0
        for row in inputs:
            sent += len(data := kit.encryptor().encrypt(kit.array(row.reshape(-1, 2), encoder)).serialize())
            received = hnp.CiphertextArray.load_from(data)
            total = received if total is None else kit.evaluator().add(total, received)
        return kit.decryptor().decrypt(total).to_numpy(encoder).reshape(-1), sent

    return work


def tenseal(inputs, moduli=(60, 40, 40, 60)):
    import tenseal as ts

    context = ts.context(ts.SCHEME_TYPE.CKKS, 8192, coeff_mod_bit_sizes=list(moduli))
    context.global_scale = 2**40

    def work():
        totals, sent = [], 0
        for start in range(0, inputs.shape[1], 4096):
            uploads = [ts.ckks_vector(context, row[start : start + 4096].tolist()).serialize() for row in inputs]
            total, *others = (ts.ckks_vector_from(context, upload) for upload in uploads)
            for other in others:
                total += other
            totals, sent = totals + total.decrypt(), sent + sum(map(len, uploads))
        return np.array(totals), sent

    return work


def nvflare(inputs):
    return tenseal(inputs, (60, 40, 40))


def secagg(inputs):
    """One round of Flower's SecAgg+ workflow, with every site a neighbour of every other."""
    from flower_grid import Grid
    from flwr.app import Context, RecordDict
    from flwr.client import NumPyClient
    from flwr.client.mod import secaggplus_mod
    from flwr.clientapp import ClientApp
    from flwr.common import ndarrays_to_parameters
    from flwr.server import LegacyContext, ServerConfig
    from flwr.server.strategy import FedAvg
    from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow

    logging.getLogger("flwr").setLevel(logging.ERROR)

    class Site(NumPyClient):
        def __init__(self, node):
            self.node = node

        def fit(self, parameters, config):
            return [inputs[self.node - 1]], 1, {}

    app = ClientApp(client_fn=lambda context: Site(context.node_id).to_client(), mods=[secaggplus_mod])

    def work():
        grid, start = Grid(app, [{}] * len(inputs)), ndarrays_to_parameters([np.zeros(1)])
        strategy = FedAvg(
            fraction_evaluate=0,
            min_fit_clients=len(inputs),
            min_available_clients=len(inputs),
            initial_parameters=start,
        )
        context = LegacyContext(Context(1, 0, {}, RecordDict(), {}), ServerConfig(num_rounds=1), strategy)
        DefaultWorkflow(SecAggPlusWorkflow(1.0, len(inputs) // 2 + 1, max_weight=1))(grid, context)
        (mean,) = context.state.array_records["parameters"].to_numpy_ndarrays()
        return mean * len(inputs), sum(
            record.count_bytes() for reply in grid.replies.values() for record in reply.content.values()
        )

    return work


def _cipher_floor(stream_bytes, sealed_bytes):
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    block, output, nonce = bytes(1 << 16), bytearray(1 << 17), bytes(12)
    stream, box = Cipher(algorithms.AES(os.urandom(32)), modes.CTR(bytes(16))).encryptor(), AESGCM(os.urandom(32))

    def work():
        for _ in range(stream_bytes // len(block)):
            stream.update_into(block, output)
        for _ in range(sealed_bytes // len(block)):
            box.decrypt(nonce, box.encrypt(nonce, block, None), None)
        return None, sealed_bytes

    return work


def shamir_floor(inputs, threshold=6):
    """Expanding each seed at both ends, and sealing the other shares and the replies."""
    return _cipher_floor(2 * (threshold - 1) * 8 * inputs.size, (len(inputs) - threshold + 1) * 8 * inputs.size)


def masking_floor(inputs):
    return _cipher_floor((len(inputs) - 1) * 8 * inputs.size, 8 * inputs.size)


def paillier_floor(inputs):
    """The modular multiplications of encryption, and the two half-size powers of decryption."""
    import gmpy2

    modulus, half, exponent, value = (
        gmpy2.mpz.from_bytes(b"\xff" + os.urandom(size - 1)) | 1 for size in (768, 384, 192, 384)
    )

    def work():
        count, product = -(-inputs.shape[1] // 53), value
        for _ in range(192 * count * len(inputs)):
            product = product * value % modulus
        gmpy2.powmod_base_list([value] * 2 * count, exponent, half)
        return None, 768 * count * len(inputs)

    return work


def ckks_floor(inputs):
    """SEAL's encryption alone."""
    from tenseal import sealapi

    from securefed.crypto.ckks import _seal

    context, key, ciphertext = _seal().context, sealapi.PublicKey(), sealapi.Ciphertext()
    sealapi.KeyGenerator(context).create_public_key(key)
    encryptor = sealapi.Encryptor(context, key)

    def work():
        for _ in range(count := len(inputs) * -(-2 * inputs.shape[1] // 4096)):
            encryptor.encrypt_zero(ciphertext)
        return None, 65536 * count

    return work
