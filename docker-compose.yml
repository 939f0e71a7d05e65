# Put SKILLGATE_ADMIN_KEY and POSTGRES_PASSWORD in .env, then: docker compose up --build. See docs/reference/operations/deployment.md.
name: skillgate

services:
  skillgate:
    build: .
    environment:
      SKILLGATE_ADMIN_KEY: ${SKILLGATE_ADMIN_KEY:?set it to a secret of at least 16 characters}
      SKILLGATE_DATABASE_URL: postgres://gateway@postgres/skillgate
      # Kept out of the URL, where some characters would need escaping.
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a secret, such as the output of openssl rand -hex 24}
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
      # The superuser, and the name of the database.
      POSTGRES_USER: skillgate
      # gateway-role.sql takes this password from the superuser, and gives it to the plain role `gateway`.
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a secret, such as the output of openssl rand -hex 24}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./config/postgres/gateway-role.sql:/docker-entrypoint-initdb.d/gateway-role.sql:ro
    healthcheck:
      # Over TCP, because the server that sets up a new volume listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=skillgate]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  postgres:
  state:
