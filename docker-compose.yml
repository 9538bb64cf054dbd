# DB_PASSWORD=... docker compose up --build --scale worker=4
#
# docs/guides/distributed.md shows how to submit a study.

x-hptune: &hptune
  build: .
  init: true
  restart: unless-stopped
  environment: &storage
    HPTUNE_STORAGE: postgresql://hptune_worker:${DB_PASSWORD:?set DB_PASSWORD}@db/hptune
  depends_on:
    db: {condition: service_healthy}

services:
  db:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: hptune
      POSTGRES_DB: hptune
      POSTGRES_PASSWORD: ${DB_PASSWORD:?set DB_PASSWORD}
    healthcheck:
      # Check over TCP: the temporary server that initializes a new volume listens only on a Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=hptune]
      interval: 2s
      timeout: 5s
      retries: 30
    volumes:
      - database:/var/lib/postgresql/data
      - ./docker-compose.sql:/docker-entrypoint-initdb.d/hptune.sql:ro

  dashboard:
    <<: *hptune
    # The dashboard has no login, so its port is published on the host's loopback only.
    command: [dashboard, --host, 0.0.0.0, --port, "8080"]
    ports:
      - 127.0.0.1:8080:8080

  worker:
    <<: *hptune
    command: [worker]
    stop_grace_period: 30s
    environment:
      <<: *storage
      # Otherwise every worker would use all of the host's cores.
      OMP_NUM_THREADS: ${THREADS_PER_WORKER:-2}
    # Every submitted study can read what this file lists, such as HF_TOKEN. The host's other variables stay there.
    env_file:
      - {path: .env.worker, required: false}
    volumes:
      - output:/output
      - models:/home/hptune/.cache

volumes:
  database:
  output:
  models:
