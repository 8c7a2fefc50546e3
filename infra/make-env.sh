#!/bin/sh
# Write a .env file with fresh secrets, for compose.yaml: by default beside this script. It never overwrites.
set -euC
umask 077
for name in POSTGRES_PASSWORD PREFECT_PASSWORD MINIO_ROOT_PASSWORD WORKER_SECRET UPLOADER_SECRET \
    READER_SECRET NOTIFY_TOKEN; do
    secret=$(openssl rand -hex 20)
    echo "$name=$secret"
done >"${1:-$(dirname "$0")/.env}"
