//! Asks xtask for the programs, kernels and builds of the lab.

use std::env;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

/// The variable in which xtask names its socket.
pub const SOCKET: &str = "CGMETER_LAB";

/// The path of a part of the lab, which xtask sets up if it must. `xtask/src/lab.rs` has the names.
/// That can take minutes, so a test asks before it starts to measure.
pub fn part(name: &str) -> Result<PathBuf> {
    let socket = env::var_os(SOCKET).with_context(|| {
        format!("only a test of the lab's tiers, run by `cargo xtask test`, can have {name}")
    })?;
    let mut xtask = UnixStream::connect(socket)?;
    writeln!(xtask, "{name}")?;
    let answer = io::read_to_string(xtask)?;
    ensure!(answer.starts_with('/'), answer);
    Ok(answer.into())
}
