"""Serves a loaded model over HTTP, in the protocol of OpenAI's API."""
