"""From a run to a server: exporting a drafter, merging an adapter, and measuring the gain."""
