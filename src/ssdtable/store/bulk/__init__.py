"""Writing whole tables: sorted SST files, made in chunks of bounded bytes and ingested at once."""
