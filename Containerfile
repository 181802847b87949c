# podman build -t bpfstat .    or    docker build -t bpfstat -f Containerfile .
FROM docker.io/library/debian:bookworm-slim AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        binutils ca-certificates clang libbpf-dev linux-libc-dev llvm make python3-venv xz-utils
WORKDIR /src

# Debian's Python is too old to build bpfstat, so it only fetches conda-forge's.
COPY packaging/requirements.txt ./
RUN python3 -m venv /opt/rattler \
    && /opt/rattler/bin/pip install --quiet --requirement requirements.txt \
    && /opt/rattler/bin/python -c "import asyncio, rattler; \
        host = rattler.VirtualPackage.detect(); \
        found = asyncio.run(rattler.solve(['conda-forge'], ['python=3.15'], virtual_packages=host)); \
        asyncio.run(rattler.install(found, '/opt/python', show_progress=False))"
ENV PYTHON=/opt/python/bin/python

COPY LICENSE Makefile README.md pyproject.toml ./
COPY packaging packaging
RUN --mount=type=cache,target=/root/.cache/bpfstat-packages make build/packages/runtime
COPY bpf_src bpf_src
COPY daemon daemon
COPY scripts scripts
COPY skel skel
COPY systemd systemd
RUN make packages FORMATS= && DESTDIR=/image PREFIX=/usr build/packages/tree/install

# The packages' tree needs only glibc. BusyBox gives `kubectl exec` a shell and commands to
# measure, and `top` needs the terminal descriptions. Scanners read status.d.
WORKDIR /debs
RUN apt-get download base-passwd busybox libc6 ncurses-base \
    && mkdir -p /image/var/lib/dpkg/status.d \
    && for name in busybox libc6 ncurses-base; do \
        dpkg --extract ${name}_*.deb /image \
        && dpkg --field ${name}_*.deb >/image/var/lib/dpkg/status.d/$name || exit; done \
    && dpkg --extract base-passwd_*.deb . \
    && cp usr/share/base-passwd/passwd.master /image/etc/passwd \
    && cp usr/share/base-passwd/group.master /image/etc/group \
    && for name in $(/image/bin/busybox --list); do \
        [ -e /image/bin/$name ] || ln -s busybox /image/bin/$name; done \
    && rm -r /image/usr/lib/*/gconv \
    && mkdir -m 1777 /image/tmp \
    && mkdir /image/run

FROM scratch
COPY --from=build /image /
ENV PATH=/usr/bin:/bin
EXPOSE 10435
# Runs as root, because container runtimes give added capabilities to no other user.
ENTRYPOINT ["bpfstat"]
CMD ["serve", "--web.listen-address=:10435"]
