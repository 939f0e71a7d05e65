# SKILLGATE_ADMIN_KEY=$(openssl rand -hex 24) docker compose up --build
name: skillgate

services:
  skillgate:
    build: .
    environment:
      SKILLGATE_ADMIN_KEY: ${SKILLGATE_ADMIN_KEY:?set it to a secret of at least 16 characters}
      SKILLGATE_DATABASE_URL: postgres://skillgate@postgres/skillgate
      # Kept out of the URL, where some characters would need escaping.
      PGPASSWORD: ${POSTGRES_PASSWORD:-skillgate}
    ports:
      - 127.0.0.1:8080:8080
    volumes:
      - ./skills:/skills:ro
      - state:/var/lib/skillgate
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Longer than `http.shutdown_delay` plus `http.drain_timeout`.
    stop_grace_period: 70s
    restart: unless-stopped
    depends_on:
      postgres:
        condition: service_healthy

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: skillgate
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-skillgate}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the server that sets up a new volume listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=skillgate]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  postgres:
  state:
