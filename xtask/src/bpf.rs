//! Builds the BPF objects that are committed in `ebpf/objects`, reproducibly.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};
use xshell::{Cmd, Shell, cmd};

use crate::cache;
use crate::toolchain::{self, LLVM_BIN};

/// One object per byte order. The programs touch no registers, so the architecture
/// only selects one of aya's equivalent sets of bindings.
const BYTE_ORDERS: [(&str, &str); 2] = [("bpfel", "x86_64"), ("bpfeb", "s390x")];

/// The checksums of the sources. With them, the agent's build script can notice a stale object
/// without a BPF toolchain.
const CHECKSUMS: &str = "ebpf/objects/sources.sha256";

pub fn rebuild(sh: &Shell) -> Result<()> {
    for (order, arch) in BYTE_ORDERS {
        let path = committed_path(order);
        let object = compile(sh, order, arch)?;
        if sh.read_binary_file(&path).ok().as_ref() != Some(&object) {
            sh.write_file(path, object)?;
        }
    }
    if sources_changed(sh)? {
        sh.write_file(CHECKSUMS, checksums(sh)?)?;
    }
    Ok(())
}

/// Fails unless the committed objects are exactly what their sources compile to.
pub fn verify(sh: &Shell) -> Result<()> {
    ensure!(!sources_changed(sh)?, "{CHECKSUMS} is stale; run `cargo xtask build`");
    for (order, arch) in BYTE_ORDERS {
        let path = committed_path(order);
        let is_current = sh.read_binary_file(&path)? == compile(sh, order, arch)?;
        ensure!(is_current, "{path} differs from its source; run `cargo xtask build`");
    }
    Ok(())
}

pub fn clippy(sh: &Shell) -> Result<()> {
    let (order, arch) = BYTE_ORDERS[0];
    Ok(cargo(sh, "clippy", order, arch)?.args(["--", "-Dwarnings"]).run()?)
}

pub fn sources_changed(sh: &Shell) -> Result<bool> {
    Ok(sh.read_file(CHECKSUMS).ok() != Some(checksums(sh)?))
}

fn committed_path(order: &str) -> String {
    format!("ebpf/objects/cgmeter.{order}.o")
}

fn compile(sh: &Shell, order: &str, arch: &str) -> Result<Vec<u8>> {
    cargo(sh, "build", order, arch)?.run()?;
    let linked = target_dir()?.join(format!("{order}-unknown-none/release/cgmeter-ebpf"));
    let stripped = linked.with_extension("o");
    let renames = demangling_flags(sh, &linked)?;
    cmd!(sh, "{LLVM_BIN}/llvm-objcopy --strip-debug {renames...} {linked} {stripped}")
        .quiet()
        .run()?;
    Ok(sh.read_binary_file(stripped)?)
}

/// The flags with which `llvm-objcopy` demangles an object's symbols. A mangled name has a hash
/// that depends on where this machine keeps the standard library's source.
fn demangling_flags(sh: &Shell, object: &Path) -> Result<Vec<String>> {
    let list = || cmd!(sh, "{LLVM_BIN}/llvm-nm --no-sort --format=just-symbols {object}");
    let mangled = list().read()?;
    let demangled = list().arg("--demangle").read()?;
    let names = mangled.lines().zip(demangled.lines());
    let changed = names.filter(|(old, new)| old != new);
    Ok(changed.map(|(old, new)| format!("--redefine-sym={old}={new}")).collect())
}

fn cargo<'a>(sh: &'a Shell, subcommand: &str, order: &str, arch: &str) -> Result<Cmd<'a>> {
    toolchain::check_pinned(sh)?;
    let registry = PathBuf::from(sh.var("CARGO_HOME")?).join("registry/src");
    let mut flags = vec![
        format!("--cfg=bpf_target_arch=\"{arch}\""),
        format!("-Clinker={}", toolchain::bpf_linker(sh)?.display()),
        "-Clink-arg=--btf".to_owned(),
        "-Ctarget-cpu=v3".to_owned(),
        format!("--remap-path-prefix={}=rust", toolchain::rust_src(sh)?.display()),
    ];
    // BTF names each source file, and must not say where this machine keeps it.
    for index in sh.read_dir(registry)? {
        flags.push(format!("--remap-path-prefix={}=crates", index.display()));
    }
    let ebpf = sh.current_dir().canonicalize()?.join("ebpf");
    flags.push(format!("--remap-path-prefix={}=ebpf", ebpf.display()));

    let cargo =
        cmd!(sh, "cargo {subcommand} --quiet --locked --release --target {order}-unknown-none")
            .arg("--manifest-path")
            .arg(ebpf.join("Cargo.toml"))
            .env("CARGO_TARGET_DIR", target_dir()?)
            .env("CARGO_INCREMENTAL", "0")
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    toolchain::build_std(sh, cargo, "core")
}

fn target_dir() -> Result<PathBuf> {
    cache::build_dir("bpf")
}

/// The checksums of the sources, in the format of `sha256sum`.
fn checksums(sh: &Shell) -> Result<String> {
    let _inside = sh.push_dir("ebpf");
    let mut names = ["Cargo.lock", "Cargo.toml", "abi/Cargo.toml"].map(PathBuf::from).to_vec();
    for dir in ["abi/src", "src", "src/kernel"] {
        for file in sh.read_dir(dir)? {
            if file.extension() == Some("rs".as_ref())
                && let Some(name) = file.file_name()
            {
                names.push(PathBuf::from(dir).join(name));
            }
        }
    }
    let mut text = String::new();
    for name in names {
        writeln!(text, "{:x}  {}", Sha256::digest(sh.read_binary_file(&name)?), name.display())?;
    }
    Ok(text)
}
