# shellcheck shell=sh
# Prints what `tidewall up` needs to know of a host, as KEY=VALUE lines. It changes nothing.
# The arguments are packages, of which it names those that are missing.
set +e
exec 2>/dev/null
say() { printf '%s=%s\n' "$1" "$2"; }
# shellcheck disable=SC2016 # dpkg-query expands these, not the shell
version_if() { dpkg-query -W -f '${db:Status-Status} ${Version}\n' "$2" | sed -En "s/^($1) //p"; }
installed() { version_if installed "$1"; }
setting() { sed -En "/^ *\\[/q; s/^ *$2 *= *[\"']?([0-9a-fA-F.:]+).*/\\1/p" "/etc/tidewall/$1.toml"; }

say time "$(date +%s)"
# shellcheck disable=SC1091
say system "$(. /etc/os-release && echo "$PRETTY_NAME")"
say host_name "$(uname -n)"
say kernel "$(uname -r)"
say boot "$(cat /proc/sys/kernel/random/boot_id) $(readlink /proc/self/ns/mnt)"
command -v apt-get >/dev/null && say architecture "$(dpkg --print-architecture)"
[ -d /run/systemd/system ] && say systemd "$(systemctl --version | sed -n '1s/^systemd //p')"
say glibc "$(getconf GNU_LIBC_VERSION | cut -d ' ' -f 2)"
say haproxy "$(installed haproxy)"
systemctl cat haproxy.service >/dev/null && say has_haproxy_unit yes
say haproxy_candidate "$(apt-cache policy haproxy | sed -n 's/^ *Candidate: //p')"
say free_kib "$(df -Pk /usr /var/lib /var/tmp | awk 'NR > 1 { print $4 }' | sort -n | head -n 1)"
for package in "$@"; do
  [ -n "$(installed "$package")" ] || say missing "$package"
done

if command -v ip >/dev/null; then
  ip -o address show up scope global | awk '{ sub("/.*", "", $4); print "address=" $2 " " $4 }'
else
  for address in $(hostname -I); do say address "- $address"; done
fi
if command -v ss >/dev/null; then
  ss -Hltnp | awk '{ sub(".*:", "", $4); split($6, name, "\""); print "listener=" $4 " " name[2] }'
else
  cat /proc/net/tcp /proc/net/tcp6 | awk '$4 == "0A" { sub(".*:", "", $2); print $2 }' | while read -r port; do
    say listener "$((0x$port))"
  done
fi
grep -qx ENABLED=yes /etc/ufw/ufw.conf && ! grep -q 7401 /etc/ufw/user.rules && say has_closed_ufw yes

say tidewall "$(installed tidewall)"
say half_installed "$(version_if 'unpacked|half-[a-z]+|triggers-[a-z]+' tidewall)"
[ -e /var/lib/tidewall/init-is-unfinished ] && say has_begun_init yes
tidewall help up >/dev/null && say knows_up yes
systemctl --quiet is-enabled tidewall-agent && say agent_is_enabled yes
# Only these, since the file has the node's key too.
grep -Eo '"(fleet|node|removed)":"?[a-z0-9]+' /var/lib/tidewall/agent/membership.json | tr -d '"' | sed 's/^/member_/; s/:/=/'
if [ -f /var/lib/tidewall/coordinator/ca.pem ]; then
  say is_coordinator yes
  say status "$(tidewall status --json --config /var/lib/tidewall/coordinator/client.toml)"
  say coordinator_address "$(setting coordinator address)"
  say coordinator_port "$(setting coordinator port)"
  say coordinator_public_address "$(setting agent public_address)"
fi
true
