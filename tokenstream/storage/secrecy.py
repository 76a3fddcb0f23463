from tokenstream.storage.urls import cut_chain, scrub

__all__ = ["cut_chain", "scrub"]
