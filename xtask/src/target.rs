//! Static builds, for this machine and for others.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::{cache, debian, toolchain};

const STATIC: &str = "-Ctarget-feature=+crt-static";

/// One of the workspace's profiles.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Profile {
    Release,
    Tested,
}

impl Profile {
    fn name(self) -> &'static str {
        match self {
            Self::Release => "release",
            Self::Tested => "tested",
        }
    }
}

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

    /// Builds `binaries`, and returns the folder that holds them.
    pub fn build(&self, sh: &Shell, profile: Profile, binaries: &[&str]) -> Result<PathBuf> {
        let binaries = binaries.iter().map(|binary| format!("--bin={binary}"));
        self.cargo(sh, "build", profile)?.args(binaries).run()?;
        self.folder(sh, profile)
    }

    /// Where the built binaries are.
    pub fn folder(&self, sh: &Shell, profile: Profile) -> Result<PathBuf> {
        Ok(sh.current_dir().canonicalize()?.join("target").join(self.triple).join(profile.name()))
    }

    /// `cargo VERB`. Every verb gets the same flags and the whole workspace, so that each finds
    /// what the others have compiled, with the same features.
    pub fn cargo<'a>(&self, sh: &'a Shell, verb: &str, profile: Profile) -> Result<Cmd<'a>> {
        let triple = self.triple;
        let cargo = cmd!(sh, "cargo {verb} --locked --workspace --target {triple}")
            .args(["--profile", profile.name()])
            .env("CARGO_TARGET_DIR", "target");
        if !self.is_host() {
            return self.cross(sh, cargo.env("RUSTFLAGS", STATIC));
        }
        let flags = if has_static_libc(sh)? { STATIC } else { "" };
        Ok(cargo.env("RUSTFLAGS", flags).env("CARGO_BUILD_BUILD_DIR", cache::build_dir("host")?))
    }

    pub fn is_host(&self) -> bool {
        self.triple == Self::host().triple
    }

    fn cross<'a>(&self, sh: &Shell, cargo: Cmd<'a>) -> Result<Cmd<'a>> {
        let triple = self.triple;
        let gcc = format!("gcc-{}", self.gnu.replace('_', "-"));
        debian::install(sh, &[&gcc, &format!("libc6-dev-{}-cross", self.debian)])?;
        let linker = format!("CARGO_TARGET_{}_LINKER", triple.to_uppercase().replace('-', "_"));
        let cargo = cargo
            .env(linker, format!("{}-gcc", self.gnu))
            // Not the host's folder: building the standard library changes what build scripts find.
            .env("CARGO_BUILD_BUILD_DIR", cache::build_dir("cross")?)
            // No unit test is built here, and code that does not unwind compiles faster.
            .env("CARGO_PROFILE_TESTED_PANIC", "abort");
        let libraries = cmd!(sh, "rustc --print target-libdir --target {triple}").read()?;
        if sh.path_exists(libraries) {
            Ok(cargo)
        } else {
            toolchain::build_std(sh, cargo, "std,panic_abort")
        }
    }
}

/// Fedora's C compiler comes without it. Only guests and packages need a static binary, and they are
/// built on Debian, which always has it.
fn has_static_libc(sh: &Shell) -> Result<bool> {
    // The compiler prints the name unchanged if it finds no such file.
    Ok(cmd!(sh, "cc -print-file-name=libc.a").read()? != "libc.a")
}
