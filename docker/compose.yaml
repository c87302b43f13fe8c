# An S3 server, shards written to it, and training on two ranks:
#   export S3_SECRET=$(openssl rand -hex 16)
#   docker compose -f docker/compose.yaml run --build train
name: shardflow

x-client: &client
  build:
    context: ..
    dockerfile: docker/Dockerfile
  environment:
    AWS_ENDPOINT_URL: http://s3:9000
    AWS_ACCESS_KEY_ID: shardflow
    AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it to 8 or more characters}
    AWS_EC2_METADATA_DISABLED: "true"

services:
  s3:
    image: minio/minio:RELEASE.2025-01-20T14-49-07Z
    command: [server, /data]
    environment:
      MINIO_ROOT_USER: shardflow
      MINIO_ROOT_PASSWORD: ${S3_SECRET:?set it to 8 or more characters}
      MINIO_UPDATE: "off"
      MINIO_BROWSER: "off"
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["data:/data"]
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 2s
      retries: 30

  write:
    <<: *client
    command: [sh, docker/write-shards.sh, demo]
    depends_on:
      s3: { condition: service_healthy }

  train:
    <<: *client
    command: >-
      torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/classify.py
      s3://demo/train s3://demo/val --checkpoint s3://demo/last.pt --epochs 3
    stop_grace_period: 30s
    depends_on:
      write: { condition: service_completed_successfully }

volumes:
  data:
