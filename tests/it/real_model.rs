//! A small open model drives the gateway, on a real OpenAI-compatible server.
