"""Published cryptographic constructions, built on cryptography, phe and TenSEAL. Nothing here knows about messages."""
