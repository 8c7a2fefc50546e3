#!/bin/sh
# Make the bucket `sluice`, a user for each policy, and the notification of arrivals. Safe to run again.
# MC_HOST_store holds MinIO's address and its root credentials.
set -eu
policies="$(dirname "$0")/../policies"

add_user() {
    mc admin policy create store "sluice-$1" "$policies/$1.json"
    # Through standard input, so that the secret is in no list of processes.
    printf '%s\n%s\n' "sluice-$1" "$2" | mc admin user add store
    mc admin policy attach store "sluice-$1" --user "sluice-$1"
}

mc ready store
mc mb --ignore-existing store/sluice
add_user worker "${WORKER_SECRET:?}"
add_user uploader "${UPLOADER_SECRET:?}"
add_user reader "${READER_SECRET:?}"
mc event add --ignore-existing store/sluice arn:minio:sqs::SLUICE:webhook \
    --event put --prefix inbox/ --suffix _SUCCESS
