"""OpenAI's HTTP API over one model. It needs the [serve] extra, and only its routes are public."""
