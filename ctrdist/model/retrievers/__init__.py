"""The models for retrieval, which `RETRIEVERS` in `config/model.py` names. See `model.towers`."""
