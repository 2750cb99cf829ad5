//! The per-user cache of tools and kernels, which outlives any one checkout.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

pub fn root() -> Result<PathBuf> {
    let home = || Some(env::home_dir()?.join(".cache"));
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(home);
    Ok(base.context("set HOME or XDG_CACHE_HOME")?.join("cgmeter"))
}

/// The cache's folder `name`, filled by `fill` unless an earlier call finished doing so.
pub fn entry(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let root = root()?;
    fs::create_dir_all(&root)?;
    let lock = File::create(root.join(format!(".{name}.lock")))?;
    lock.lock()?;
    let dir = root.join(name);
    let complete_marker = dir.join(".complete");
    if !complete_marker.exists() {
        eprintln!("xtask: setting up {name} in {}", dir.display());
        if dir.exists() {
            fs::remove_dir_all(&dir)?;
        }
        fs::create_dir(&dir)?;
        fill(&dir).with_context(|| format!("setting up {name}"))?;
        File::create(complete_marker)?;
    }
    Ok(dir.canonicalize()?)
}

/// Where cargo keeps what it compiles, so that a fresh clone finds its dependencies built.
pub fn build_dir(name: &str) -> Result<PathBuf> {
    let dir = root()?.join("target").join(name);
    let stamp = dir.join("checkout");
    let checkout = env!("CARGO_MANIFEST_DIR");
    // Cargo compares modification times, so it would mistake another checkout's crates for ours.
    // When the checkout changes, their fingerprints are deleted.
    if fs::read_to_string(&stamp).ok().as_deref() != Some(checkout) {
        fs::create_dir_all(&dir)?;
        let delete_fingerprints = ["-regex", r".*/\.fingerprint/\(cgmeter\|xtask\).*", "-delete"];
        crate::finish(Command::new("find").arg(&dir).args(delete_fingerprints))?;
        fs::write(stamp, checkout)?;
    }
    Ok(dir)
}
