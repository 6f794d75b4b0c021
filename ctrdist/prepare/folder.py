"""Where each file of prepared data lies. See docs/data.md."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreparedFolder:
    uri: str

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    def sibling(self, name: str) -> "PreparedFolder":
        return PreparedFolder(f"{self.uri.rpartition('/')[0]}/{name}")

    @property
    def manifest(self) -> str:
        return f"{self.uri}/prepared.json"

    @property
    def encoder(self) -> str:
        return f"{self.uri}/encoder.safetensors"

    @property
    def counts(self) -> str:
        return f"{self.uri}/counts"

    @property
    def held_out(self) -> str:
        return f"{self.uri}/held_out"

    @property
    def side(self) -> str:
        return f"{self.uri}/side"

    def catalogue(self, as_before: bool = False) -> str:
        """Encoded, or in an update `as_before`: by the earlier run's encoder."""
        return f"{self.uri}/catalogue{'-before' if as_before else ''}.parquet"

    @property
    def bad_rows(self) -> str:
        return f"{self.uri}/bad_rows.jsonl"

    @property
    def work(self) -> str:
        """What only an unfinished preparation needs."""
        return f"{self.uri}/work"

    def receipts(self, pass_name: str) -> str:
        return f"{self.work}/{pass_name}"

    def bad_rows_of(self, piece: str) -> str:
        return f"{self.work}/bad/{piece}.jsonl"
