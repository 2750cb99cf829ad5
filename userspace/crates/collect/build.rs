//! Refuses to embed BPF objects that are older than their sources.

use std::error::Error;
use std::fs;
use std::path::Path;

use sha2::{Digest, Sha256};

fn main() -> Result<(), Box<dyn Error>> {
    let ebpf = Path::new("../../../ebpf");
    let manifest = ebpf.join("objects/sources.sha256");
    println!("cargo::rerun-if-changed={}", manifest.display());
    for line in fs::read_to_string(manifest)?.lines() {
        let (expected, name) = line.split_once("  ").ok_or("malformed sources.sha256")?;
        let source = ebpf.join(name);
        println!("cargo::rerun-if-changed={}", source.display());
        let digest = fs::read(source).map(|text| format!("{:x}", Sha256::digest(text)));
        if !digest.is_ok_and(|digest| digest == expected) {
            println!("cargo::error=ebpf/{name} has changed; run `cargo xtask build`");
        }
    }
    Ok(())
}
