"""The OpenAI-compatible HTTP server. Only `options` can be imported without the `serve` extra."""
