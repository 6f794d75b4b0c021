"""The stored formats: their versions, migrations, seals and fingerprints."""
