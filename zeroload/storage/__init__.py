"""Where bytes live: one `FileSystem` for disks, S3 and the web, reached through `fs`. It knows no format."""
