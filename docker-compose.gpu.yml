# DB_PASSWORD=... docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
#
# Gives the workers the GPU that GPU_ID names. The host needs the NVIDIA Container Toolkit.

services:
  worker:
    # A DataLoader's processes pass batches through shared memory.
    shm_size: 2g
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${GPU_ID:-0}"]
              capabilities: [gpu]
