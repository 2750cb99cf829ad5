//! A libvirt daemon for the tests. It is unpacked and never installed, as installing
//! it would start services and change the firewall.

use std::path::PathBuf;

use anyhow::Result;
use xshell::Shell;

use crate::cache;
use crate::debian::{self, Archive};

const PACKAGES: [&str; 4] =
    ["libvirt0", "libvirt-clients", "libvirt-daemon", "libvirt-daemon-driver-qemu"];

/// The libraries that those packages link with, and the tools that make the daemon's namespaces.
const DEPENDENCIES: &str = "iproute2 libacl1 libapparmor1 libaudit1 libcap-ng0 libcurl3-gnutls \
    libglib2.0-0 libgnutls30 libnl-3-200 libnuma1 libreadline8 libsasl2-2 libssh-4 libssh2-1 \
    libtirpc3 libxml2 libyajl2 util-linux";

pub fn unpacked(sh: &Shell) -> Result<PathBuf> {
    debian::install(sh, &DEPENDENCIES.split(' ').collect::<Vec<_>>())?;
    cache::entry("libvirt", |dir| {
        Archive::open(sh, "bookworm", "amd64")?.unpack(sh, &PACKAGES, dir)?;
        // Only the QEMU driver stays. The others would manage the machine's networks, firewall and
        // storage.
        let drivers = dir.join("usr/lib/x86_64-linux-gnu/libvirt/connection-driver");
        for driver in sh.read_dir(drivers)? {
            if !driver.ends_with("libvirt_driver_qemu.so") {
                sh.remove_path(driver)?;
            }
        }
        Ok(())
    })
}
