//! Tests that drive the built binary. They need root, and `cargo xtask test` starts them.
//!
//! [`table`] lists them all, and [`runner`] runs them.

mod backends;
mod browser;
mod churn;
mod commands;
mod connections;
mod containers;
mod delivery;
mod deploy;
mod events;
mod faults;
mod given_kernel;
mod guest;
mod libvirt;
mod listen;
mod otlp;
mod profile;
mod recording;
mod released;
mod report;
mod request_size;
mod runner;
mod runtimes;
mod scraping;
mod table;
mod tenants;
mod terminal;

use std::env;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

/// The variable in which xtask names its socket.
const LAB_SOCKET: &str = "CGMETER_LAB";

fn main() -> Result<ExitCode> {
    runner::main()
}

/// The path of a part of the lab, which xtask sets up if it must. `xtask/src/lab.rs` has the names.
/// That can take minutes, so a test asks before it starts to measure.
fn lab(part: &str) -> Result<PathBuf> {
    let socket = env::var_os(LAB_SOCKET).with_context(|| {
        format!("only a test of the lab's tiers, run by `cargo xtask test`, can have {part}")
    })?;
    let mut xtask = UnixStream::connect(socket)?;
    writeln!(xtask, "{part}")?;
    let answer = io::read_to_string(xtask)?;
    ensure!(answer.starts_with('/'), answer);
    Ok(answer.into())
}
