"""The weights: their optimizers, the ledger of their gradients, and the audit of their values."""
