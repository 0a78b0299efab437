# relight for a team, on one host: Prefect with PostgreSQL, a worker, a Ray head and node, and S3.
#
#   cd deploy
#   (umask 077; for name in POSTGRES_PASSWORD PREFECT_PASSWORD RAY_AUTH_TOKEN S3_SECRET_KEY; do
#       echo "$name=$(openssl rand -hex 32)"; done > .env)
#   docker compose up --build --detach
#
# The UI is at http://127.0.0.1:4200, and its password is admin:PREFECT_PASSWORD. Ports are
# published on loopback only: reach them from elsewhere through SSH, or a proxy with TLS.
name: relight

x-relight: &relight
  image: relight
  pull_policy: never
  build: {context: .., dockerfile: deploy/Dockerfile}
  init: true
  restart: unless-stopped

x-storage-settings: &storage-settings
  RELIGHT_STORAGE: s3://relight/runs
  AWS_ENDPOINT_URL: http://s3:9000
  AWS_ACCESS_KEY_ID: relight
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?}
  AWS_EC2_METADATA_DISABLED: "true"

x-ray-settings: &ray-settings
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?}
  RAY_HEAD: ray-head:6379

x-prefect-settings: &prefect-settings
  PREFECT_API_URL: http://prefect:4200/api
  PREFECT_UI_URL: http://127.0.0.1:4200
  PREFECT_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?}

x-patience: &patience
  interval: 5s
  timeout: 20s
  start_period: 2m

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_DB: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: [postgres:/var/lib/postgresql/data]
    networks: [database]
    healthcheck:
      <<: *patience
      test: [CMD, pg_isready, --host=127.0.0.1, --username=prefect]

  prefect:
    <<: *relight
    command: prefect server start --host 0.0.0.0 --port 4200
    environment:
      PREFECT_SERVER_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?}
      PREFECT_SERVER_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_SERVICES_SCHEDULER_MIN_SCHEDULED_TIME: PT2M  # not an hour of recoveries
      PREFECT_SERVER_DATABASE_DRIVER: postgresql+asyncpg
      PREFECT_SERVER_DATABASE_HOST: postgres
      PREFECT_SERVER_DATABASE_USER: prefect
      PREFECT_SERVER_DATABASE_NAME: prefect
      PREFECT_SERVER_DATABASE_PASSWORD: ${POSTGRES_PASSWORD:?}
    ports: ["127.0.0.1:4200:4200"]
    networks: [default, database]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *patience
      test: [CMD, wget, -qO-, "http://127.0.0.1:4200/api/health"]

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only S3 asks for keys, so SeaweedFS's other servers listen on the container's own loopback.
    command: >-
      server -ip=127.0.0.1 -master.telemetry=false
      -s3 -s3.ip.bind=0.0.0.0 -s3.port=9000 -s3.port.iceberg=0
    healthcheck:  # which makes the bucket
      <<: *patience
      test: >-
        echo s3.bucket.list | weed shell -master=127.0.0.1:9333 | grep -qw relight
        || ! echo s3.bucket.create -name relight | weed shell -master=127.0.0.1:9333
    environment:
      AWS_ACCESS_KEY_ID: relight
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?}
    ports: ["127.0.0.1:9000:9000"]
    volumes: [s3:/data]

  ray-head:
    <<: *relight
    command: ray start --head --port=6379 --num-cpus=0 --include-dashboard=false --block
    environment:
      <<: [*ray-settings, *storage-settings]
    shm_size: 1gb
    healthcheck:
      <<: *patience
      test: [CMD, ray, health-check, --address=127.0.0.1:6379]

  # Add nodes with `docker compose up --detach --scale ray-node=3`.
  ray-node:
    <<: *relight
    command: ray start --address=ray-head:6379 --block
    environment:
      <<: [*ray-settings, *storage-settings]
    shm_size: 4gb
    stop_grace_period: 40s  # SIGTERM drains the node for 30 s, in which its runs save
    depends_on:
      ray-head: {condition: service_healthy}
      s3: {condition: service_healthy}

  register:
    <<: *relight
    command: /deploy/register.sh
    restart: "no"
    environment:
      <<: [*prefect-settings, *storage-settings]
    depends_on:
      prefect: {condition: service_healthy}

  worker:
    <<: *relight
    command: /deploy/worker.sh
    environment:
      <<: [*prefect-settings, *ray-settings, *storage-settings]
    # Your code. A job's `entrypoint: train.py:train` is looked for here, and sent to the nodes.
    volumes: ["${JOBS_DIR:-../relight/examples}:/jobs:ro"]
    shm_size: 1gb
    stop_grace_period: 75s
    depends_on:
      register: {condition: service_completed_successfully}
      ray-head: {condition: service_healthy}
      s3: {condition: service_healthy}

networks:
  database: {internal: true}

volumes:
  postgres:
  s3:
