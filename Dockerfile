# CI does not build this file.
FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin ostia

FROM debian:bookworm-slim
COPY --from=build /source/target/release/ostia /usr/local/bin/ostia
# nobody, by number: Kubernetes cannot tell whether a name is root's, so runAsNonRoot refuses one.
USER 65534:65534
# A container's loopback is its own, so published ports need this. `docker run -p` decides who
# can reach them.
ENV OSTIA_LISTEN=0.0.0.0
EXPOSE 11211
ENTRYPOINT ["ostia"]
