"""The name of `tp.models.hub` in the plugins of tp 0.1.0, of which snapshots hold copies."""

from tp.models.hub import fetch_model, fetch_tokenizer, local_folder

__all__ = ["fetch_model", "fetch_tokenizer", "local_folder"]
