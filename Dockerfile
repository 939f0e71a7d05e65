FROM rust:1.95-bookworm AS build
WORKDIR /build
COPY Cargo.toml Cargo.lock ./
COPY config/skillgate.yaml config/skill.schema.json config/
COPY migrations migrations
COPY src src
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/build/target \
    cargo build --release --locked && cp target/release/skillgate /usr/local/bin/

FROM node:22-bookworm-slim AS node

FROM python:3.13-slim-bookworm
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl git libstdc++6 openssh-client tini tzdata \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv==0.13.15 pydantic==2.14.4 docstring-parser==0.18.0 \
    && groupadd --gid 10001 skillgate \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /var/lib/skillgate skillgate \
    && install -d -m 700 -o skillgate -g skillgate /var/lib/skillgate
# The base image has no bytecode and skills cannot write any, so each process would compile its imports again.
RUN python -m compileall -q -x site-packages /usr/local/lib/python3.13
COPY --from=node /usr/local/bin/node /usr/local/bin/
COPY --from=node /usr/local/lib/node_modules/npm /usr/local/lib/node_modules/npm
RUN ln -s ../lib/node_modules/npm/bin/npm-cli.js /usr/local/bin/npm \
    && ln -s ../lib/node_modules/npm/bin/npx-cli.js /usr/local/bin/npx
COPY --from=build /usr/local/bin/skillgate /usr/local/bin/
COPY skills /skills

# The default `skills` setting is ./skills. A variable would override a configuration file's list.
WORKDIR /
ENV SKILLGATE_LISTEN=0.0.0.0:8080 SKILLGATE_STATE_DIR=/var/lib/skillgate/state
USER 10001:10001
VOLUME /var/lib/skillgate
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=6s --start-period=60s \
    CMD ["curl", "--fail", "--silent", "--noproxy", "*", "http://127.0.0.1:8080/readyz"]

# tini reaps the orphans that skills leave behind.
ENTRYPOINT ["tini", "--", "skillgate"]
CMD ["serve"]
