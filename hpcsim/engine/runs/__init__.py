"""The run folder: its lock, records, staleness, migrations, status, plan and provenance."""
