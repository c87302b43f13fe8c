#!/bin/sh
# Draws the demo's photos and writes them to a bucket, which is made if need be. Usage: write-shards.sh BUCKET
set -eu
photos=$(mktemp -d)
trap 'rm -rf "$photos"' EXIT

python -c 'import s3fs, sys; s3fs.S3FileSystem().makedirs(sys.argv[1], exist_ok=True)' "$1"
python examples/shapes.py "$photos" 2000
shardflow write "$photos/train" "s3://$1/train" --labels folders --max-samples 500
shardflow write "$photos/val" "s3://$1/val" --labels folders
