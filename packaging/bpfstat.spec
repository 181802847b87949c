# The staged files are final, so rpmbuild must not strip, compile or link them.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w2.xzdio
%global _build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm
%global _buildhost localhost
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1

Name: bpfstat
Version: ${version}
Release: 1
Summary: ${summary}
License: MIT, and others for what is bundled
# Other packages must not resolve their dependencies to the bundled libraries.
AutoReqProv: no
Requires: glibc >= ${glibc}

%description
This package has the command, the service, and their own Python and libbpf.

%install
cp -a "%{staged}/." "%{buildroot}"

# Each script's argument is the number of versions that will be installed afterwards.
%pre
${hooks}
if [ "$1" = 1 ]; then refuse_other_installation; fi

# Runs after the old version's files are removed.
%posttrans
${hooks}
add_settings
after_install

%preun
${hooks}
if [ "$1" = 0 ]; then before_remove; fi

%postun
${hooks}
if [ "$1" = 0 ]; then after_remove; fi

%files
${files}
