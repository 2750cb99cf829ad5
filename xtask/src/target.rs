//! Static release builds, for this machine and for others.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{cache, debian, toolchain};

pub struct Target {
    pub triple: &'static str,
    /// The prefix of the C cross compiler.
    gnu: &'static str,
    /// Debian's name for the architecture.
    pub debian: &'static str,
}

const fn target(triple: &'static str, gnu: &'static str, debian: &'static str) -> Target {
    Target { triple, gnu, debian }
}

pub static X86_64: Target = target("x86_64-unknown-linux-gnu", "x86_64-linux-gnu", "amd64");
pub static AARCH64: Target = target("aarch64-unknown-linux-gnu", "aarch64-linux-gnu", "arm64");
pub static POWER: Target =
    target("powerpc64le-unknown-linux-gnu", "powerpc64le-linux-gnu", "ppc64el");
pub static S390X: Target = target("s390x-unknown-linux-gnu", "s390x-linux-gnu", "s390x");

static ALL: [&Target; 4] = [&X86_64, &AARCH64, &POWER, &S390X];

impl Target {
    pub fn host() -> &'static Self {
        let is_host = |target: &&Self| target.triple.starts_with(std::env::consts::ARCH);
        ALL.into_iter().find(is_host).unwrap_or(&X86_64)
    }

    pub fn parse(triple: &str) -> Result<&'static Self> {
        let known = || format!("choose one of {}", ALL.map(|target| target.triple).join(", "));
        ALL.into_iter().find(|target| target.triple == triple).with_context(known)
    }

    pub fn of_debian(arch: &str) -> Result<&'static Self> {
        ALL.into_iter().find(|target| target.debian == arch).context("unknown architecture")
    }

    /// Builds `binaries` and returns the folder that holds them, `target/TRIPLE/release`.
    pub fn build(&self, sh: &Shell, binaries: &[&str]) -> Result<PathBuf> {
        self.build_in("release", sh, binaries)
    }

    /// The same, with one of the workspace's profiles.
    pub fn build_in(&self, profile: &str, sh: &Shell, binaries: &[&str]) -> Result<PathBuf> {
        let triple = self.triple;
        // The whole workspace is named so that every build gives dependencies the same features.
        let mut cargo = cmd!(sh, "cargo build --locked --workspace --target {triple}")
            .args(["--profile", profile])
            .args(binaries.iter().map(|binary| format!("--bin={binary}")))
            .env(
                "CARGO_BUILD_BUILD_DIR",
                cache::build_dir(if profile == "release" { triple } else { profile })?,
            )
            .env("CARGO_TARGET_DIR", "target")
            .env("RUSTFLAGS", "-Ctarget-feature=+crt-static");
        if triple != Self::host().triple {
            let gcc = format!("gcc-{}", self.gnu.replace('_', "-"));
            debian::install(sh, &[&gcc, &format!("libc6-dev-{}-cross", self.debian)])?;
            let linker = format!("CARGO_TARGET_{}_LINKER", triple.to_uppercase().replace('-', "_"));
            cargo = cargo.env(linker, format!("{}-gcc", self.gnu));
            let libraries = cmd!(sh, "rustc --print target-libdir --target {triple}").read()?;
            if !sh.path_exists(libraries) {
                cargo = toolchain::build_std(sh, cargo, "std,panic_abort")?;
            }
        }
        cargo.run()?;
        Ok(sh.current_dir().canonicalize()?.join(format!("target/{triple}/{profile}")))
    }
}
