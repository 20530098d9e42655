"""The ledger, its costs and its exits, in scalar Python that every loop compiles in."""
