
# Only for the .deb and the .rpm.

prefix=/usr

# The unit and the command of `make install` would override the package's, or be overwritten.
refuse_other_installation() {
    for other in /usr/local /usr; do
        [ -e $other/lib/bpfstat/installed-files ] || continue
        cat >&2 <<MESSAGE
bpfstat is already in $other, from \`make install\` or the tarball. Remove that first, as root:
    systemctl disable --now bpfstat
    cd $other && xargs rm -f <lib/bpfstat/installed-files && rm -r lib/bpfstat
The settings stay. Then install this package again, and run: systemctl enable --now bpfstat
MESSAGE
        exit 1
    done
}

# The package does not own the settings, so an upgrade never prompts about them.
add_settings() {
    if [ ! -e /etc/bpfstat/bpfstat.yml ]; then
        [ -d /etc/bpfstat ] || install -d /etc/bpfstat
        install -m 644 /usr/share/bpfstat/bpfstat.yml /etc/bpfstat/bpfstat.yml
        echo "To run bpfstat now and at each boot: systemctl enable --now bpfstat"
    fi
}
