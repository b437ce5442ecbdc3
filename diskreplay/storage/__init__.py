"""The bytes on disk: Zarr shards, logs, and the kernels that write and read them."""
