"""A party's ledger: the durable record of the study that it approved and of all that it has sent.

ledger.py     the public class: approving a study, and locking
file.py       reading the file, and adding changes to it
contents.py   a ledger as it is held in memory
records.py    the records that are stored in the file
journal.py    the signed, append-only file that holds the records
payloads.py   the large items of a sum under way, which are kept in a folder beside the file
"""

from securefed.deploy.ledger.ledger import Ledger, ledger_of

__all__ = ["Ledger", "ledger_of"]
