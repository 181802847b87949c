# Functions that modify the running system, shared by the .deb, the .rpm and install.py.
# They expect $prefix. A failure here is reported, but leaves the files installed or removed.

PATH=$PATH:/usr/sbin:/sbin

has_systemd() {
    [ -d /run/systemd/system ]
}

# Another installation's unit may override this one; its service must not be modified.
is_our_unit() {
    has_systemd && [ "$(readlink -f "$(systemctl show --value --property=FragmentPath \
        bpfstat.service)")" = "$(readlink -f "$prefix/lib/systemd/system/bpfstat.service")" ]
}

reload_units() {
    if has_systemd; then systemctl daemon-reload || true; fi
}

add_group() {
    if command -v systemd-sysusers >/dev/null; then
        systemd-sysusers "$prefix/lib/sysusers.d/bpfstat.conf"
    else
        getent group bpfstat >/dev/null || groupadd --system bpfstat
    fi || echo "Without the group bpfstat, only root can measure through the daemon." >&2
}

after_install() {
    reload_units
    running=false
    if is_our_unit; then
        # A service that is activating may be waiting to start again after a failure.
        case $(systemctl is-active bpfstat.service) in
        active | activating | reloading) running=true ;;
        esac
    fi
    if ! grep -qs '^bpfstat:' /etc/group; then
        # A running 0.1.0 has a dynamic group of this name, which would be mistaken for the static one.
        if $running; then systemctl stop bpfstat.service || true; fi
        add_group
    fi
    if $running; then systemctl restart bpfstat.service || true; fi
}

before_remove() {
    if is_our_unit; then
        systemctl disable --now bpfstat.service || true
        systemctl reset-failed bpfstat.service 2>/dev/null || true
    fi
}

# The group owns no files, so it is deleted unless another installation needs it.
remove_group() {
    if [ ! -e /usr/lib/sysusers.d/bpfstat.conf ] && [ ! -e /usr/local/lib/sysusers.d/bpfstat.conf ] &&
        grep -qs '^bpfstat:' /etc/group && command -v groupdel >/dev/null; then
        groupdel bpfstat || true
    fi
}

# A group with members is kept, like the settings.
after_remove() {
    reload_units
    if grep -qs '^bpfstat:.*:$' /etc/group; then remove_group; fi
}
