"""The OpenAI API over one batching engine. Only `options` and `listener` import without the `serve` extra."""
