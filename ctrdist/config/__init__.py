"""The job, as frozen pydantic models."""
