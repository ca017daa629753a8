"""Embedding models and rerankers, which compute every input whole and give a vector or a score."""
