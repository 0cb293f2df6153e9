"""Human review: the queue, the ledger of decisions, and their export."""
