"""Finding, downloading, unpacking and decoding the files that --data names."""
