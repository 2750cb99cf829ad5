//! What stable Rust lacks for building BPF and foreign targets: the standard
//! library's source, LLVM and bpf-linker.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::{cache, debian};

const BPF_LINKER_VERSION: &str = "0.13.0";
pub const LLVM_BIN: &str = "/usr/lib/llvm-22/bin";

/// Fails unless the compiler is the pinned one, which alone reproduces the committed BPF objects.
pub fn check_pinned(sh: &Shell) -> Result<()> {
    let found = rust_version(sh)?;
    ensure!(
        sh.read_file("rust-toolchain.toml")?.contains(&format!("\"{found}\"")),
        "the BPF objects need the Rust that rust-toolchain.toml names, and this is {found}"
    );
    Ok(())
}

fn rust_version(sh: &Shell) -> Result<String> {
    let version = cmd!(sh, "rustc --version").read()?;
    Ok(version.split(' ').nth(1).context("unexpected `rustc --version`")?.to_owned())
}

/// The `library` folder of the compiler's source: rustup's, or else conda-forge's.
pub fn rust_src(sh: &Shell) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let in_sysroot = PathBuf::from(cmd!(sh, "rustc --print sysroot").read()?).join(LIBRARY);
    if in_sysroot.exists() {
        return Ok(in_sysroot);
    }
    let version = rust_version(sh)?;
    let entry = cache::entry(&format!("rust-src-{version}"), |dir| {
        if cmd!(sh, "micromamba --version").read().is_err() {
            return Ok(cmd!(sh, "rustup component add rust-src").run()?);
        }
        let prefix = dir.join("prefix");
        cmd!(sh, "micromamba create -yq -p {prefix} -c conda-forge --no-deps rust-src={version}")
            .run()?;
        Ok(())
    })?;
    // rustup installs the source in the sysroot, and micromamba in the cache.
    Ok(if in_sysroot.exists() { in_sysroot } else { entry.join("prefix").join(LIBRARY) })
}

/// Lets `cargo` compile `crates` of the standard library for the target.
pub fn build_std<'a>(sh: &Shell, cargo: Cmd<'a>, crates: &str) -> Result<Cmd<'a>> {
    Ok(cargo
        .arg(format!("-Zbuild-std={crates}"))
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", rust_src(sh)?))
}

pub fn bpf_linker(sh: &Shell) -> Result<PathBuf> {
    debian::install(sh, &["llvm-22-dev"])?;
    let root = cache::entry(&format!("bpf-linker-{BPF_LINKER_VERSION}"), |dir| {
        let features = ["--no-default-features", "--features=llvm-22"];
        cmd!(
            sh,
            "cargo install bpf-linker@{BPF_LINKER_VERSION} --locked {features...} --root {dir}"
        )
        .env("PATH", format!("{LLVM_BIN}:{}", sh.var("PATH")?))
        .run()?;
        Ok(())
    })?;
    Ok(root.join("bin/bpf-linker"))
}
