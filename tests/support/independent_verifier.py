"""A verifier that follows docs/ledger-format.md and imports nothing from sqlgate."""

import gzip
import json
from hashlib import sha256

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key


def lines(state, folder, chain, first):
    for path in sorted((state / folder).glob(f"{chain}.*")):
        if int(path.name.split(".")[1]) >= first:
            with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
                yield from (line[:-1] for line in file if line.endswith(b"\n"))


def verify_independently(state):
    """Each chain's last sequence number. Raises if anything was changed."""
    body, signature = (state / "heads/manifest.json").read_bytes().split(b"\n")
    manifest = json.loads(body)
    keys = [load_pem_public_key((state / "keys/ledger.pub").read_bytes())]
    for number, key in enumerate(manifest["keys"][1:], 2):
        keys[-1].verify(bytes.fromhex(key["endorsement"]), f"sqlgate key 1 {number} {key['public']}".encode())
        keys.append(Ed25519PublicKey.from_public_bytes(bytes.fromhex(key["public"])))
    keys[-1].verify(bytes.fromhex(signature.decode()), b"sqlgate manifest 1 " + body)
    last = {}
    for chain, listed in manifest["chains"].items():
        seq, prev, signed = listed["first"] - 1, listed["prev"], {}
        details = lines(state, "details", chain, listed["details_first"])
        for line in lines(state, "ledger", chain, listed["first"]):
            record, seq = json.loads(line), seq + 1
            assert record["v"] in (1, 2)
            assert (record["seq"], record["prev"]) == (seq, prev)
            prev = sha256(line).hexdigest()
            if "details" in record and seq >= listed["details_first"]:
                assert sha256(next(details)).hexdigest() == record["details"]
            if record["kind"] == "checkpoint":
                signed[seq] = sha256(line.rpartition(b',"signature":"')[0]).hexdigest()
                message = f"sqlgate head 1 {chain} {seq} {record['at']} {signed[seq]}"
                keys[record["key"] - 1].verify(bytes.fromhex(record["signature"]), message.encode())
        for head in (json.loads((state / f"heads/{chain}.head").read_bytes()), listed["anchor"]):
            if head:
                message = f"sqlgate head 1 {chain} {head['seq']} {head['at']} {head['digest']}"
                keys[head["key"] - 1].verify(bytes.fromhex(head["signature"]), message.encode())
                assert head["seq"] < listed["first"] or signed[head["seq"]] == head["digest"]
        last[chain] = seq
    return last
