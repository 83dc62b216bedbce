"""The stored formats: their schemas, their migrations, and the layout of a run directory."""
