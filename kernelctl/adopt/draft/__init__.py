"""This package drafts a manifest for an existing kernel, for `init --from`."""
