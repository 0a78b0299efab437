"""The kinds of storage that a `Store` can use. A backend tries each call once; the store retries.

`base` defines the interface. `disk` serves local and mounted folders, `s3` serves S3 and compatible
servers, `gcs` and `azure` serve the other two clouds, and `generic` serves any other fsspec file
system. `s3` uses `s3_connections` to drop stalled requests, and `s3_keys` to renew expired keys.
"""
