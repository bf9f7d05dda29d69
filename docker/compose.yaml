# The agent shares a network with the gate only. docs/deployment.md has the steps.
name: sqlgate

services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in docker/.env}
      APP_PASSWORD: ${APP_PASSWORD:?set it in docker/.env}
    volumes:
      - data:/var/lib/postgresql
      - ./init.sql:/docker-entrypoint-initdb.d/init.sql:ro
    networks: [database]
    healthcheck:
      # Over TCP, since the server that runs init.sql listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1]
      interval: 2s
      retries: 30

  gate:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      SQLGATE_UPSTREAM: postgresql://app@postgres/app
      PGPASSWORD: ${APP_PASSWORD:?set it in docker/.env}
    volumes:
      # The folder, since a mounted file would not follow an editor that replaces it.
      - ./policy:/etc/sqlgate:ro
      - state:/var/lib/sqlgate
    networks: [database, agents]
    depends_on:
      postgres: { condition: service_healthy }
    restart: unless-stopped
    stop_grace_period: 25s
    read_only: true
    # For the temporary files of `ledger show` and `replay`.
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  # psql stands in for your agent.
  agent:
    image: postgres:18
    profiles: [agent]
    user: nobody
    entrypoint: [psql]
    networks: [agents]
    depends_on:
      gate: { condition: service_healthy }
    cap_drop: [ALL]

networks:
  agents:
  database:
    internal: true

volumes:
  data:
  state:
