"""Admission: the host-wide ledger, which has the final say on whether a sandbox fits."""
