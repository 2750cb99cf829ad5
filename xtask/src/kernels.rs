//! Debian's stock kernels, for the guests.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::cache;
use crate::debian::{self, Archive, find};

/// Each guest's name, and the Debian suite and metapackage of its kernel. A name starts with the
/// architecture. A guest whose name ends in `-devices` has disks and network devices.
const KERNELS: [(&str, &str, &str); 15] = [
    ("amd64-5.10", "bullseye", "linux-image-cloud-amd64"),
    ("amd64-6.1", "bookworm", "linux-image-amd64"),
    ("amd64-6.1-devices", "bookworm", "linux-image-cloud-amd64"),
    ("amd64-6.1-rt", "bookworm", "linux-image-rt-amd64"),
    ("amd64-6.12", "bookworm-backports", "linux-image-amd64"),
    ("amd64-6.12-security", "bookworm-security", "linux-image-6.12-amd64"),
    ("amd64-7", "trixie-backports", "linux-image-amd64"),
    ("amd64-7-rt", "trixie-backports", "linux-image-rt-amd64"),
    // Swap is counted by cgroup only from Linux 6.13.
    ("amd64-latest-devices", "trixie-backports", "linux-image-cloud-amd64"),
    ("amd64-latest-crypt-devices", "trixie-backports", "linux-image-cloud-amd64"),
    ("arm64-6.1", "bookworm", "linux-image-arm64"),
    ("arm64-6.12", "bookworm-backports", "linux-image-arm64"),
    ("ppc64el-6.1", "bookworm", "linux-image-powerpc64le"),
    ("ppc64el-6.12", "bookworm-backports", "linux-image-powerpc64le"),
    ("s390x-6.12", "bookworm-backports", "linux-image-s390x"),
];

/// The devices' drivers, in the order of loading. Each kernel has some of them built in.
const MODULES: &str = "virtio_ring virtio virtio_pci_modern_dev virtio_pci_legacy_dev virtio_pci \
    virtio_blk virtio_balloon failover net_failover virtio_net veth loop";

/// What a guest with `-crypt` in its name has besides.
const CRYPT_MODULES: &str = "dm-mod dm-crypt ecb xts";

/// Returns a folder that holds the guest's kernel as `image`. For a guest with devices it also
/// holds `modules`, whose files sort by name in the order of loading.
pub fn unpacked(sh: &Shell, guest: &str) -> Result<PathBuf> {
    let known = KERNELS.into_iter().find(|(name, ..)| *name == guest);
    let (_, suite, metapackage) = known.context("the lab has no such kernel")?;
    let arch = guest.split('-').next().unwrap_or_default();
    let has_devices = guest.ends_with("-devices");
    let mut modules = Vec::from_iter(MODULES.split(' ').filter(|_| has_devices));
    if guest.contains("-crypt") {
        modules.extend(CRYPT_MODULES.split(' '));
    }
    // A folder that was filled when there were fewer modules must not be taken for this one.
    let name = match modules.len() {
        0 => format!("kernel-{guest}"),
        count => format!("kernel-{guest}-{count}-modules"),
    };
    cache::entry(&name, |dir| {
        let archive = Archive::open(sh, suite, arch)?;
        let files = sh.create_temp_dir()?;
        let image = archive.unpack_kernel(sh, metapackage, files.path())?;
        sh.copy_file(image, dir.join("image"))?;
        if !has_devices {
            return Ok(());
        }
        debian::install(sh, &["xz-utils"])?;
        for (order, module) in modules.iter().enumerate() {
            if let Some(file) = find(sh, files.path(), &format!("{module}.ko*"))? {
                // With these flags, a file that is not compressed is copied.
                let code = cmd!(sh, "xz --decompress --stdout --force {file}").output()?.stdout;
                sh.write_file(dir.join(format!("modules/{order:02}-{module}.ko")), code)?;
            }
        }
        Ok(())
    })
}
