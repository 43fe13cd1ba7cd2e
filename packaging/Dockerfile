# From the repository's root: docker build --file packaging/Dockerfile --tag shardwright:0.3.0 .
FROM rust:1.95-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin shardwright && strip target/release/shardwright

# It has a shell, for the hooks of `shardwright worker`, and the public authorities, for https:// and rediss://.
FROM debian:bookworm-slim
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -r /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --no-create-home shardwright \
    && install --directory --owner shardwright --group shardwright --mode 700 /var/lib/shardwright
COPY --from=build /source/target/release/shardwright /usr/local/bin/shardwright
USER 10001:10001
WORKDIR /var/lib/shardwright
VOLUME /var/lib/shardwright
EXPOSE 7400 7401 6379
ENTRYPOINT ["shardwright"]
CMD ["--help"]
