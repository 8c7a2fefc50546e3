# Prefect with PostgreSQL, MinIO and a worker. There are no default passwords: run ./make-env.sh first.
name: sluice

x-image: &image
  image: sluice:cpu
  build: { context: .., dockerfile: infra/Dockerfile, target: cpu }
  init: true
  restart: unless-stopped

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run ./make-env.sh}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, prefect]
      interval: 5s
      retries: 30

  prefect:
    <<: *image
    command: [prefect, server, start, --host, 0.0.0.0]
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD:?}@postgres/prefect
      PREFECT_SERVER_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?run ./make-env.sh}
      PREFECT_SERVER_UI_API_URL: /api
      # A lease kept in memory is lost with its server, and its GPU slot would never be given back.
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
    volumes: [prefect:/home/sluice]
    ports: ["127.0.0.1:4200:4200"]
    depends_on:
      postgres: { condition: service_healthy }
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 10s
      retries: 30

  minio:
    image: ${MINIO_IMAGE:-quay.io/minio/minio:latest}
    restart: unless-stopped
    command: [server, /data, --quiet]
    environment:
      MINIO_ROOT_USER: admin
      MINIO_ROOT_PASSWORD: ${MINIO_ROOT_PASSWORD:?run ./make-env.sh}
      MINIO_UPDATE: "off"
      MINIO_CALLHOME_ENABLE: "off"
      MINIO_BROWSER: "off"
      MINIO_NOTIFY_WEBHOOK_ENABLE_SLUICE: "on"
      MINIO_NOTIFY_WEBHOOK_ENDPOINT_SLUICE: http://sluice:4201/
      MINIO_NOTIFY_WEBHOOK_AUTH_TOKEN_SLUICE: ${NOTIFY_TOKEN:?run ./make-env.sh}
    volumes: [minio:/data]
    ports: ["127.0.0.1:9000:9000"]

  minio-setup:
    image: ${MC_IMAGE:-quay.io/minio/mc:latest}
    entrypoint: [sh, /infra/minio/setup.sh]
    environment:
      MC_HOST_store: http://admin:${MINIO_ROOT_PASSWORD:?}@minio:9000
      WORKER_SECRET: ${WORKER_SECRET:?run ./make-env.sh}
      UPLOADER_SECRET: ${UPLOADER_SECRET:?run ./make-env.sh}
      READER_SECRET: ${READER_SECRET:?run ./make-env.sh}
    volumes: [./minio:/infra/minio:ro, ./policies:/infra/policies:ro]
    depends_on: [minio]

  # The worker and the watch on the inbox. `--scale sluice=2` adds another of each.
  sluice:
    <<: *image
    command: [sluice, serve, --host, 0.0.0.0]
    stop_grace_period: 1m
    environment:
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?}
      PREFECT_UI_URL: http://127.0.0.1:4200
      AWS_ENDPOINT_URL: http://minio:9000
      AWS_DEFAULT_REGION: us-east-1
      AWS_ACCESS_KEY_ID: sluice-worker
      AWS_SECRET_ACCESS_KEY: ${WORKER_SECRET:?}
      SLUICE_STORE: s3://sluice
      SLUICE_NOTIFY_PORT: "4201"
      SLUICE_NOTIFY_TOKEN: ${NOTIFY_TOKEN:?}
      SLUICE_POLL_SECONDS: "60"
      SLUICE_WEBHOOK_URL: ${WEBHOOK_URL:-}
    depends_on:
      prefect: { condition: service_healthy }
      minio-setup: { condition: service_completed_successfully }

volumes:
  postgres:
  prefect:
  minio:
