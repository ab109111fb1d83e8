"""Published constructions, assembled from cryptography, phe and TenSEAL. Nothing here knows of messages."""
