"""Connections to the other nodes. Every message is traced and charged airtime here."""
