"""Pool settings, and finding registrations whose workers are gone."""
