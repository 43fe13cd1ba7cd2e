#!/usr/bin/env bash
# Builds a Debian package around a binary: packaging/deb.sh target/release/shardwright shardwright.deb
set -euo pipefail
usage="usage: $0 BINARY OUTPUT.deb"
binary=$(realpath "${1:?$usage}")
output=${2:?$usage}
here=$(dirname "$0")
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
umask 022
chmod 755 "$root"

place() { install -D -m 644 "$1" "$root/usr/$2"; }
install -D -s "$binary" "$root/usr/bin/shardwright"
install -D "$here/postinst" "$root/DEBIAN/postinst"
install -d "$root/etc/shardwright" "$root/usr/share/man/man1"
for unit in "$here"/*.service; do place "$unit" "lib/systemd/system/$(basename "$unit")"; done
place "$here/sysusers.conf" lib/sysusers.d/shardwright.conf
place "$here/alerts.yml" share/shardwright/alerts.yml
place "$here/grafana.json" share/shardwright/grafana.json
place <(cat "$here"/../LICENSE-*) share/doc/shardwright/copyright
place <("$binary" completions bash) share/bash-completion/completions/shardwright
place <("$binary" completions zsh) share/zsh/vendor-completions/_shardwright
place <("$binary" completions fish) share/fish/vendor_completions.d/shardwright.fish
"$binary" manual "$root/usr/share/man/man1"
gzip -9n "$root"/usr/share/man/man1/*

cat >"$root/DEBIAN/control" <<CONTROL
Package: shardwright
Version: $("$binary" --version | cut -d ' ' -f 2)
Architecture: $(dpkg --print-architecture)
Maintainer: Shardwright
Section: database
Priority: optional
Depends: libc6 (>= $(getconf GNU_LIBC_VERSION | cut -d ' ' -f 2)), libgcc-s1
Recommends: ca-certificates
Description: shard controller and sharded key-value store
 A Raft-replicated controller that assigns shards to groups and hands them off
 safely, and a linearizable key-value store that speaks Redis Cluster.
CONTROL
dpkg-deb --root-owner-group -Zgzip --build "$root" "$output"
